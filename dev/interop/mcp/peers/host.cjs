// A host on the official TypeScript SDK. It finishes one call, and cancels another on a line of input.
const { once } = require("node:events");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

async function main() {
  const host = new Client({ name: "ts", version: "1" }, { capabilities: { elicitation: {} } });
  host.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { answer: "yes" } }));
  await host.connect(new StreamableHTTPClientTransport(new URL(process.argv[2])));
  await host.listTools();
  const done = await host.callTool({ name: "visit", arguments: { act: "finish" } });
  console.log(JSON.stringify(done.structuredContent));

  const stop = new AbortController();
  const call = host.callTool({ name: "visit", arguments: { act: "cancel" } }, undefined, { signal: stop.signal });
  await once(process.stdin, "data");
  stop.abort();
  await call.catch(() => {});
}

main();
