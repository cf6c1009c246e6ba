// The client of @a2a-js/sdk behind the line protocol of `tests/stock.py`.
import { createInterface } from "node:readline";
import * as a2a from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";
import { toJsonRpcError } from "@a2a-js/sdk/errors";
import { importJWK } from "jose";

const [url, binding] = process.argv.slice(2);
const { TOKEN, JWKS } = process.env;
console.debug = () => {};

const Transport = { JSONRPC: JsonRpcTransportFactory, "HTTP+JSON": RestTransportFactory }[binding];
const client = await new ClientFactory({ transports: [new Transport()] }).createFromUrl(url);
const options = TOKEN && { serviceParameters: { Authorization: `Bearer ${TOKEN}` } };
const print = (line) => console.log(JSON.stringify(line));

const unary = (name, Request, Response) => async (params) => {
  const result = await client[name](Request.fromJSON(params), options);
  if (Response) print({ result: Response.toJSON(result) });
};
const streaming = (name, Request) => async (params) => {
  for await (const event of client[name](Request.fromJSON(params), options)) {
    print({ result: a2a.StreamResponse.toJSON(event) });
  }
};
const Sent = {
  toJSON: (sent) => ("messageId" in sent ? { message: a2a.Message.toJSON(sent) } : { task: a2a.Task.toJSON(sent) }),
};
const Push = a2a.TaskPushNotificationConfig;

const methods = {
  // The SDK loses a card's security schemes when it parses one, so it must verify the raw document.
  VerifyCard: a2a.verifyAgentCardSignature((kid) => importJWK(JSON.parse(JWKS).keys.find((key) => key.kid === kid))),
  SendMessage: unary("sendMessage", a2a.SendMessageRequest, Sent),
  SendStreamingMessage: streaming("sendMessageStream", a2a.SendMessageRequest),
  GetTask: unary("getTask", a2a.GetTaskRequest, a2a.Task),
  ListTasks: unary("listTasks", a2a.ListTasksRequest, a2a.ListTasksResponse),
  CancelTask: unary("cancelTask", a2a.CancelTaskRequest, a2a.Task),
  SubscribeToTask: streaming("resubscribeTask", a2a.SubscribeToTaskRequest),
  CreateTaskPushNotificationConfig: unary("createTaskPushNotificationConfig", Push, Push),
  GetTaskPushNotificationConfig: unary("getTaskPushNotificationConfig", a2a.GetTaskPushNotificationConfigRequest, Push),
  ListTaskPushNotificationConfigs: unary(
    "listTaskPushNotificationConfig",
    a2a.ListTaskPushNotificationConfigsRequest,
    a2a.ListTaskPushNotificationConfigsResponse,
  ),
  DeleteTaskPushNotificationConfig: unary(
    "deleteTaskPushNotificationConfig",
    a2a.DeleteTaskPushNotificationConfigRequest,
  ),
  GetExtendedAgentCard: async () => print({ result: a2a.AgentCard.toJSON(await client.getAgentCard(options)) }),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { method, params } = JSON.parse(line);
  await methods[method](params).then(
    () => print({}),
    (error) => print({ error: toJsonRpcError(error).code, message: error.message }),
  );
}
