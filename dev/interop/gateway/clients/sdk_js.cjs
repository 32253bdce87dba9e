// Drives the gateway with @a2a-js/sdk. Arguments: URL, token, transport.
const { randomUUID } = require("node:crypto");
const { Role, TaskState } = require("@a2a-js/sdk");
const { ClientFactory, ClientFactoryOptions } = require("@a2a-js/sdk/client");

const [url, token, transport] = process.argv.slice(2);
const options = { serviceParameters: { Authorization: `Bearer ${token}` } };

const request = (text) => ({
  message: {
    messageId: randomUUID(),
    role: Role.ROLE_USER,
    parts: [{ content: { $case: "text", value: text } }],
  },
});
const textOf = (...artifacts) =>
  artifacts.flatMap((artifact) => artifact.parts.map((part) => part.content.value)).join("");
const state = (status) => TaskState[status.state].replace("TASK_STATE_", "").toLowerCase();

async function main() {
  const preferred = { preferredTransports: [transport] };
  const factory = new ClientFactory(
    ClientFactoryOptions.createFrom(ClientFactoryOptions.default, preferred),
  );
  // The card's path is resolved as a relative URL, so the base needs its last slash.
  const client = await factory.createFromUrl(`${url}/`);
  const done = await client.sendMessage(request("quick"), options);
  const seen = { sent: [state(done.status), textOf(done.artifacts.at(-1))], streamed: "" };
  let id;
  for await (const { payload } of client.sendMessageStream(request("slow"), options)) {
    if (payload.$case === "statusUpdate") seen.final = state(payload.value.status);
    if (payload.$case !== "artifactUpdate") continue;
    id = payload.value.taskId;
    seen.streamed += textOf(payload.value.artifact);
    if (!seen.receipt) {
      const metadata = { countermand: { reason: { code: "user-left" } } };
      seen.receipt = state((await client.cancelTask({ id, metadata }, options)).status);
    }
  }
  const task = await client.getTask({ id }, options);
  Object.assign(seen, { kept: textOf(...task.artifacts), metadata: task.metadata });
  await client.cancelTask({ id: done.id }, options).catch((error) => {
    seen.too_late = error.name.includes("TaskNotCancelable");
  });
  console.log(JSON.stringify(seen));
}

main();
