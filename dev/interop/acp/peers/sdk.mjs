// Loads the official npm SDK from the pinned environment: PROGRAM 1|2 ENVIRONMENT ...
import { join } from "node:path";
import { Readable, Writable } from "node:stream";
import { pathToFileURL } from "node:url";

export const version = Number(process.argv[2]);
const entry = `node_modules/@agentclientprotocol/sdk/dist/v${version}/stable/acp.js`;
export const acp = await import(pathToFileURL(join(process.argv[3], entry)));

export const stream = (output, input) =>
  acp.ndJsonStream(Writable.toWeb(output), Readable.toWeb(input));
