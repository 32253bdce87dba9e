// Stands for a browser with the manual's pages open in its tabs. It takes a command on each line
// of stdin, and answers each with a line. `ai-sdk.mjs` and `ag-ui.mjs` are the manual's own code.
import { createInterface } from "node:readline";
import { openAgent } from "./ag-ui.mjs";
import { openChat } from "./ai-sdk.mjs";

function aiSdk(url, token, id, saved) {
  const { chat, outcome } = openChat(url, token, id, saved);
  const parts = () => (chat.lastMessage?.role === "assistant" ? chat.lastMessage.parts : []);
  const tools = () => parts().filter((part) => part.type.startsWith("tool-"));
  const asked = () => tools().filter((part) => part.state === "approval-requested");
  const questions = () =>
    tools().filter((part) => part.type === "tool-question" && part.state === "input-available");
  const answered = () => tools().some((part) => part.state === "approval-responded");
  return {
    outcome,
    send: (text) => void chat.sendMessage({ text }),
    regenerate: () => void chat.regenerate(),
    stop: () => chat.stop(),
    attach: () => void chat.resumeStream(),
    async answer(approved) {
      for (const { approval } of asked()) {
        await chat.addToolApprovalResponse({ id: approval.id, approved, reason: "as I said" });
      }
    },
    async reply(output) {
      for (const { toolCallId } of questions()) await chat.addToolOutput({ toolCallId, output });
      void chat.sendMessage();
    },
    look: () => ({
      busy: ["submitted", "streaming"].includes(chat.status) || (answered() && !chat.error),
      error: chat.error?.message,
      messages: chat.messages,
      text: parts().map((part) => (part.type === "text" ? part.text : "")).join(""),
      calls: tools().map((part) => ({
        id: part.toolCallId,
        name: part.type.slice("tool-".length),
        input: part.input,
        output: part.state === "output-denied" ? "It was declined." : (part.output ?? part.errorText),
      })),
      asked: [...asked(), ...questions()].map((part) => part.toolCallId),
      outcome: parts().find((part) => part.type === "data-outcome")?.data,
    }),
  };
}

function agUi(url, token, id, saved) {
  const { agent, attach, outcome } = openAgent(url, token, id, saved);
  const seen = {};
  const subscriber = {
    onCustomEvent({ event }) {
      if (event.name === "countermand.outcome") seen.outcome = event.value;
    },
    onRunErrorEvent({ event }) {
      if (event.code !== "abort") seen.error = event.message;
    },
  };
  function track(running) {
    Object.assign(seen, { busy: true, error: undefined, outcome: undefined });
    running.catch((error) => (seen.error = error.message)).finally(() => (seen.busy = false));
  }
  const run = (parameters) => track(agent.runAgent(parameters, subscriber));
  const afterUser = () => agent.messages.findLastIndex((each) => each.role === "user") + 1;
  const turn = (role) => agent.messages.slice(afterUser()).filter((each) => each.role === role);
  const resume = (entry) => agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...entry }));
  return {
    outcome,
    send(content) {
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
      run(agent.pendingInterrupts.length ? { resume: resume({ status: "cancelled" }) } : {});
    },
    regenerate() {
      agent.setMessages(agent.messages.slice(0, afterUser()));
      run({ forwardedProps: { regenerate: true } });
    },
    retry: () => run({}),
    stop: () => agent.abortRun(),
    attach: () => track(attach(subscriber)),
    answer(approved, editedArgs) {
      const payload = { approved, editedArgs, reason: "as I said" };
      run({ resume: resume({ status: "resolved", payload }) });
    },
    reply: (payload) => run({ resume: resume({ status: "resolved", payload }) }),
    look: () => ({
      ...seen,
      messages: agent.messages,
      text: turn("assistant").map((each) => each.content ?? "").join(""),
      calls: turn("assistant").flatMap((each) => each.toolCalls ?? []).map((call) => ({
        id: call.id,
        name: call.function.name,
        input: JSON.parse(call.function.arguments || "null"),
        output: turn("tool").find((each) => each.toolCallId === call.id)?.content,
      })),
      asked: agent.pendingInterrupts.map((each) => each.toolCallId),
    }),
  };
}

const tabs = {};
const protocols = { "ai-sdk": aiSdk, "ag-ui": agUi };

createInterface({ input: process.stdin }).on("line", async (line) => {
  const { number, tab, verb, given } = JSON.parse(line);
  let reply;
  try {
    if (verb === "open") tabs[tab] = protocols[given[0]](...given.slice(1));
    reply = { value: verb === "open" ? null : await tabs[tab][verb](...given) };
  } catch (error) {
    reply = { failure: error.stack };
  }
  process.stdout.write(`${JSON.stringify({ number, ...reply })}\n`);
});
