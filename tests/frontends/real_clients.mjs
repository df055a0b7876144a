// The real npm clients, driven by lines of JSON. `frontends_clients.py` has the other end.
import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import * as ai from "ai";

const [protocol, url, thread, token] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };
const history = async () => (await fetch(`${url}${thread}/messages`, { headers })).json();
let dropAt = null; // the client goes away once its messages have this text
let error = null;
let ranTools = [];
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

function aiSdk() {
  const state = {
    status: "ready",
    messages: [],
    snapshot: structuredClone,
    popMessage: () => state.messages.pop(),
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    replaceMessage(index, message) {
      state.messages = [...state.messages];
      state.messages[index] = structuredClone(message);
      if (dropAt && JSON.stringify(message).includes(dropAt)) chat.stop();
    },
  };
  let finished;
  const chat = new (class extends ai.AbstractChat {})({
    id: thread,
    state,
    transport: new ai.DefaultChatTransport({ api: url, headers }),
    sendAutomaticallyWhen: (options) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall: ({ toolCall }) => void ranTools.push(toolCall.toolName),
    onError: (cause) => (error = cause.message),
    onFinish: () => finished?.(),
  });
  const parts = (name) => chat.lastMessage.parts.filter((part) => part.state === name);
  // The SDK itself must find that the answers are complete, and send them.
  async function sentByItself(answer) {
    const done = new Promise((resolve) => (finished = resolve));
    await answer();
    await done;
  }
  const giveOutput = ({ value }) => {
    const { toolCallId } = parts("input-available").find((part) => !part.providerExecuted);
    return sentByItself(() => chat.addToolOutput({ toolCallId, output: value }));
  };
  return {
    messages: () => chat.messages,
    send: ({ text, files }) =>
      chat.sendMessage({
        text,
        files: files.map(({ name, type, data }) => ({
          type: "file",
          filename: name,
          mediaType: type,
          url: `data:${type};base64,${data}`,
        })),
      }),
    decide: ({ decision }) =>
      sentByItself(async () => {
        for (const part of parts("approval-requested"))
          await chat.addToolApprovalResponse({ id: part.approval.id, ...decision });
      }),
    answer: giveOutput,
    give_result: giveOutput,
    regenerate: () => chat.regenerate(),
    edit: ({ index, text }) => chat.sendMessage({ text, messageId: chat.messages[index].id }),
    reconnect: () => chat.resumeStream(),
    async load() {
      const messages = await history();
      chat.messages = messages.length ? await ai.validateUIMessages({ messages }) : [];
    },
  };
}

function agUi() {
  const agent = new HttpAgent({ url, headers, threadId: thread });
  const tools = [{ name: "locate", description: "The client's own words." }];
  let pending = [];
  const subscriber = {
    onMessagesChanged({ messages }) {
      if (dropAt && JSON.stringify(messages).includes(dropAt)) agent.abortRun();
    },
    onRunErrorEvent: ({ event }) => void (event.code !== "abort" && (error = event.message)),
    onRunFinishedEvent: (end) => void (pending = end.pendingToolCallIds ?? []),
    onToolCallEndEvent({ toolCallName }) {
      if (["locate", "ask_user"].includes(toolCallName)) ranTools.push(toolCallName);
    },
  };
  function run(answer = { status: "cancelled" }, forwardedProps = {}) {
    const resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...answer }));
    return agent.runAgent({ tools, resume, forwardedProps }, subscriber);
  }
  return {
    messages: () => agent.messages,
    send({ text, files }) {
      const parts = files.map(({ name, type, data }) => ({
        type: type.startsWith("image/") ? "image" : "document",
        source: { type: "data", value: data, mimeType: type },
        metadata: { filename: name },
      }));
      const content = parts.length ? [{ type: "text", text }, ...parts] : text;
      agent.addMessage({ id: randomUUID(), role: "user", content });
      return run();
    },
    decide: ({ decision }) => run({ status: "resolved", payload: decision }),
    answer: ({ value }) => run({ status: "resolved", payload: value }),
    give_result({ value }) {
      agent.addMessage({ id: randomUUID(), role: "tool", toolCallId: pending[0], content: value });
      return run();
    },
    regenerate() {
      const index = agent.messages.findLastIndex((message) => message.role === "user");
      agent.setMessages(agent.messages.slice(0, index + 1));
      return run(undefined, { regenerate: true });
    },
    edit({ index, text }) {
      const edited = { ...agent.messages[index], content: text };
      agent.setMessages([...agent.messages.slice(0, index), edited]);
      return run();
    },
    reconnect: () => run(),
    load: async () => agent.setMessages(await history()),
  };
}

const client = protocol === "ai-sdk" ? aiSdk() : agUi();
// The AG-UI client cancels a body that has already failed, and nothing awaits that.
process.on("unhandledRejection", () => {});
for await (const line of createInterface({ input: process.stdin })) {
  const { action, drop_at, ...values } = JSON.parse(line);
  dropAt = drop_at;
  error = null;
  try {
    await client[action](values);
  } catch (cause) {
    error = cause.message;
  }
  console.log(JSON.stringify({ messages: client.messages(), error, ranTools, warnings }));
}
