// The twin of client.py, on the official npm SDK: client.mjs 1|2 ENVIRONMENT AGENT...
import { spawn } from "node:child_process";
import { once } from "node:events";
import { acp, stream, version } from "./sdk.mjs";

function mailbox() {
  const values = [];
  const takers = [];
  return {
    put: (value) => (takers.length ? takers.shift()(value) : values.push(value)),
    get: async () => (values.length ? values.shift() : new Promise((take) => takers.push(take))),
  };
}

const [program, ...rest] = process.argv.slice(4);
const child = spawn(program, rest, { stdio: ["pipe", "pipe", "inherit"] });
const exited = once(child, "exit");
const asked = mailbox();
const ended = mailbox();
const endings = [];
let text = "";

async function drive(agent) {
  const info = { name: "npm", version: "1" };
  const able = { elicitation: { form: {} } };
  const hello =
    version === 1 ? { clientInfo: info, clientCapabilities: able } : { info, capabilities: able };
  await agent.request("initialize", { protocolVersion: version, ...hello });
  const { sessionId } = await agent.request("session/new", { cwd: "/", mcpServers: [] });

  function prompt(text) {
    const control = new AbortController();
    const params = { sessionId, prompt: [{ type: "text", text }] };
    agent.request("session/prompt", params, { cancellationSignal: control.signal }).then(
      (result) => result.stopReason && ended.put(result.stopReason),
      (error) => ended.put(error.code),
    );
    return control;
  }

  for (const act of ["finish", "cancel", "withdraw", "close"]) {
    const turn = prompt(act);
    const answer = await asked.get();
    if (act === "finish") answer({ outcome: "selected", optionId: "yes" });
    else if (act === "close") await agent.request("session/close", { sessionId });
    else if (act === "withdraw" && version === 1) turn.abort();
    else {
      if (act === "withdraw") {
        const held = prompt("held");
        await agent.request("session/list", {});
        held.abort();
        endings.push(await ended.get());
      }
      await agent.notify("session/cancel", { sessionId });
      answer({ outcome: "cancelled" });
    }
    endings.push(await ended.get());
  }
}

await acp
  .client({ name: "npm" })
  .onNotification("session/update", ({ params: { update } }) => {
    if (update.sessionUpdate === "agent_message_chunk") text += update.content.text ?? "";
    if (update.state === "idle") ended.put(update.stopReason);
  })
  .onRequest("session/request_permission", async () => ({ outcome: await new Promise(asked.put) }))
  .onRequest("elicitation/create", () => ({ action: "accept", content: { answer: "Ada" } }))
  .connectWith(stream(child.stdin, child.stdout), drive);
child.stdin.end();
await exited;
console.log(JSON.stringify({ endings, text }));
