// The official JavaScript client: reads the card, streams one task and cancels another.
import { randomUUID } from "node:crypto";
import { Message, TaskState } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";

const client = await new ClientFactory().createFromUrl(process.argv[2]);
const options = { serviceParameters: { Authorization: `Bearer ${process.env.TOKEN}` } };
const asking = (text) => ({
  message: Message.fromJSON({ messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }] }),
});

const card = await client.getAgentCard(options);
const chunks = [];
let streamed;
for await (const { payload } of client.sendMessageStream(asking("Say it."), options)) {
  if (payload.$case === "artifactUpdate") chunks.push(payload.value.artifact.parts[0].content.value);
  else streamed = TaskState[payload.value.status.state];
}

let cancelled, last;
for await (const { payload } of client.sendMessageStream(asking("Block."), options)) {
  last = TaskState[payload.value.status.state];
  if (payload.$case === "task") {
    cancelled = await client.cancelTask({ id: payload.value.id }, options);
  }
}

const skills = card.skills.map((skill) => skill.id);
const state = TaskState[cancelled.status.state];
console.log(JSON.stringify({ skills, chunks, streamed, id: cancelled.id, state, last }));
