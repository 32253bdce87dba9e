// The twin of agent.py, on the official npm SDK.
import { acp, stream, version } from "./sdk.mjs";

const sessionId = "s";
const options = [
  { optionId: "go", name: "Go", kind: "allow_once" },
  { optionId: "halt", name: "Halt", kind: "reject_once" },
];
let stopReason = "end_turn";
let wake;
const cancelled = new Promise((resolve) => (wake = resolve));

const update = (client, update) => client.notify("session/update", { sessionId, update });
const say = (client, text) =>
  update(client, {
    sessionUpdate: "agent_message_chunk",
    messageId: "a",
    content: { type: "text", text },
  });

async function work(client, prompt) {
  await say(client, "thinking ");
  const about = version === 1 ? { toolCall: { toolCallId: "t", title: "Edit" } } : { title: "Edit" };
  const asked = { sessionId, options, ...about };
  const { outcome } = await client.request("session/request_permission", asked);
  await say(client, outcome.optionId ?? "cancelled");
  if (prompt[0].text === "hang") await cancelled;
  return { stopReason };
}

acp
  .agent({ name: "npm" })
  .onRequest("initialize", () =>
    version === 1
      ? { protocolVersion: 1, agentCapabilities: { sessionCapabilities: { close: {} } } }
      : { protocolVersion: 2, info: { name: "npm", version: "1" }, capabilities: { session: {} } },
  )
  .onRequest("session/new", () => ({ sessionId }))
  .onRequest("session/close", () => ({}))
  .onRequest("session/prompt", async ({ client, params }) => {
    if (version === 1) return work(client, params.prompt);
    await update(client, { sessionUpdate: "user_message", messageId: "m", content: params.prompt });
    await update(client, { sessionUpdate: "state_update", state: "running" });
    work(client, params.prompt).then((end) =>
      update(client, { sessionUpdate: "state_update", state: "idle", ...end }),
    );
    return { messageId: "m" };
  })
  .onNotification("session/cancel", async ({ client, params }) => {
    stopReason = "cancelled";
    await say(client, ` (${params._meta.countermand.reason.code})`);
    wake();
  })
  .connect(stream(process.stdout, process.stdin));
