// An agent on @a2a-js/sdk. It keeps the contract described in common.py.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const express = require("express");
const { AgentCard, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } = require("@a2a-js/sdk");
const { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } = require("@a2a-js/sdk/server");
const { UserBuilder, agentCardHandler, jsonRpcHandler } = require("@a2a-js/sdk/server/express");

const running = new Map();
const contexts = new Map();

function status(bus, taskId, state, text) {
  const message = text && { messageId: `${taskId}-q`, role: "ROLE_AGENT", parts: [{ text }] };
  const update = {
    taskId,
    contextId: contexts.get(taskId),
    status: { state: `TASK_STATE_${state}`, message, timestamp: new Date().toISOString() },
  };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
}

const executor = {
  async execute({ taskId, contextId, userMessage, task }, bus) {
    const [name, units, ...words] = userMessage.parts[0].content.value.split(" ");
    const run = { canceled: false, left: words.includes("slow") ? 3 : 0 };
    running.set(taskId, run);
    contexts.set(taskId, contextId);
    const fresh = Task.fromJSON({ id: taskId, contextId, status: { state: "TASK_STATE_WORKING" } });
    bus.publish(AgentEvent.task(task ?? { ...fresh, history: [userMessage] }));
    status(bus, taskId, "WORKING");
    for (let unit = 1; unit <= Number(units); unit++) {
      await sleep(50);
      if (run.canceled && run.left-- === 0) break;
      fs.appendFileSync(process.env.WORK_LOG, `${name} ${unit} ${contextId}\n`);
      const artifact = { artifactId: name, name, parts: [{ text: `unit ${unit}\n` }] };
      const chunk = { taskId, contextId, artifact, append: unit > 1 };
      bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON(chunk)));
    }
    running.delete(taskId);
    if (run.canceled) status(bus, taskId, "CANCELED");
    else if (words.includes("ask")) status(bus, taskId, "INPUT_REQUIRED", "More?");
    else status(bus, taskId, "COMPLETED");
  },

  async cancelTask(taskId, bus) {
    if (running.has(taskId)) running.get(taskId).canceled = true;
    else status(bus, taskId, "CANCELED");
  },
};

const app = express();
const server = app.listen(0, "127.0.0.1", () => {
  const url = `http://127.0.0.1:${server.address().port}`;
  const card = AgentCard.fromJSON({
    name: "worker",
    description: "Counts.",
    version: "1",
    capabilities: { streaming: true },
    supportedInterfaces: [{ url: `${url}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
  });
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
  app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
  app.use("/rpc", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
  fs.writeFileSync(process.env.URL_FILE, `${url}\n`);
});
