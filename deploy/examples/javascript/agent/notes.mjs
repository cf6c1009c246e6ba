// Adds each message to a list, and answers with the list.
import { AgentCard, Task } from "@a2a-js/sdk";
import { TaskNotCancelableError } from "@a2a-js/sdk/errors";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const port = Number(process.env.PORT);
const notes = [];

const executor = {
  async execute({ taskId, contextId, userMessage }, bus) {
    notes.push(...userMessage.parts.filter((part) => part.content?.$case === "text").map((part) => part.content.value));
    const text = notes.map((note, index) => `${index + 1}. ${note}\n`).join("");
    const task = Task.fromJSON({
      id: taskId,
      contextId,
      status: { state: "TASK_STATE_COMPLETED" },
      artifacts: [{ artifactId: "notes", parts: [{ text }] }],
    });
    bus.publish(AgentEvent.task(task));
    bus.finished();
  },
  async cancelTask() {
    throw new TaskNotCancelableError();
  },
};

const card = AgentCard.fromJSON({
  name: "notes",
  description: "Keeps a list of notes.",
  version: "1.0.0",
  supportedInterfaces: [{ url: `http://127.0.0.1:${port}/`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
  capabilities: { streaming: true },
  defaultInputModes: ["text/plain"],
  defaultOutputModes: ["text/plain"],
  skills: [{ id: "note", name: "Take a note", description: "Adds a note and shows them all.", tags: ["notes"] }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);

const app = express();
app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
app.use(jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
app.listen(port, "127.0.0.1");
