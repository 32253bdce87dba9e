// A server on the official TypeScript SDK, which writes down what it really does.
//     node server.cjs LOG [PORT]
const { randomUUID } = require("node:crypto");
const { appendFileSync } = require("node:fs");
const { createServer } = require("node:http");
const { InMemoryTaskStore } = require("@modelcontextprotocol/sdk/experimental/tasks");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const { z } = require("zod");

const [log, port] = process.argv.slice(2);
const note = (what, name) => appendFileSync(log, JSON.stringify([what, name, process.pid]) + "\n");
const inputSchema = { name: z.string(), seconds: z.number().default(600) };
const worked = { content: [{ type: "text", text: "worked" }] };

async function work({ name, seconds }, isCancelled) {
  note("start", name);
  for (const end = Date.now() + 1000 * seconds; Date.now() < end; ) {
    if (await isCancelled()) return note("stop", name);
    await new Promise((wake) => setTimeout(wake, 10));
  }
  return worked;
}

function newServer() {
  const tasks = { cancel: {}, requests: { tools: { call: {} } } };
  const options = { capabilities: { tasks }, taskStore: new InMemoryTaskStore() };
  const server = new McpServer({ name: "ts", version: "1" }, options);
  server.registerTool("work", { inputSchema }, (given, { signal }) => work(given, () => signal.aborted));
  server.experimental.tasks.registerToolTask(
    "job",
    { inputSchema, execution: { taskSupport: "required" } },
    {
      async createTask(given, { taskStore }) {
        const task = await taskStore.createTask({});
        const isCancelled = async () => (await taskStore.getTask(task.taskId)).status === "cancelled";
        work(given, isCancelled).then((result) => result && taskStore.storeTaskResult(task.taskId, "completed", result));
        return { task };
      },
      getTask: (_, { taskStore, taskId }) => taskStore.getTask(taskId),
      getTaskResult: (_, { taskStore, taskId }) => taskStore.getTaskResult(taskId),
    },
  );
  return server;
}

if (port) {
  const sessions = new Map();
  createServer(async (request, response) => {
    let transport = sessions.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, transport),
      });
      await newServer().connect(transport);
    }
    await transport.handleRequest(request, response);
  }).listen(Number(port), "127.0.0.1");
} else {
  newServer().connect(new StdioServerTransport());
}
