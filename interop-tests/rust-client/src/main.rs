//! The official Rust client behind the line protocol of `tests/stock.py`.
//!
//! Usage: `lazaret-rust-client AGENT_URL BINDING`, with any bearer token in `TOKEN`.

use std::sync::Arc;
use std::{env, io};

use a2a::{A2AError, StreamResponse};
use a2a_client::agent_card::AgentCardResolver;
use a2a_client::auth::AuthInterceptor;
use a2a_client::{A2AClient, A2AClientFactory, BoxStream, Transport};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json};

type Client = A2AClient<Box<dyn Transport>>;
type Outcome = Result<(), Box<dyn std::error::Error>>;

#[derive(Deserialize)]
struct Call {
    method: String,
    params: Value,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let mut arguments = env::args().skip(1);
    let (url, binding) =
        arguments.next().zip(arguments.next()).ok_or("give a URL and a binding")?;
    let mut factory = A2AClientFactory::builder().preferred_bindings(vec![binding.clone()]);
    if let Ok(token) = env::var("TOKEN") {
        factory = factory.with_interceptor(Arc::new(AuthInterceptor::bearer(token)));
    }
    let card = AgentCardResolver::new(None).resolve(&url).await?;
    let (client, interface) = factory.build().create_from_card_with_interface(&card).await?;
    if interface.protocol_binding != binding {
        return Err(format!("the client fell back to {}", interface.protocol_binding).into());
    }

    for line in io::stdin().lines() {
        match call(&client, serde_json::from_str(&line?)?).await {
            Ok(()) => println!("{{}}"),
            Err(error) => {
                let error = error.downcast::<A2AError>()?;
                println!("{}", json!({ "error": error.code, "message": error.message }));
            }
        }
    }
    Ok(())
}

async fn call(client: &Client, Call { method, params }: Call) -> Outcome {
    match method.as_str() {
        "SendMessage" => print(client.send_message(&from_value(params)?).await?),
        "SendStreamingMessage" => {
            print_each(client.send_streaming_message(&from_value(params)?).await?).await
        }
        "GetTask" => print(client.get_task(&from_value(params)?).await?),
        "ListTasks" => print(client.list_tasks(&from_value(params)?).await?),
        "CancelTask" => print(client.cancel_task(&from_value(params)?).await?),
        "SubscribeToTask" => {
            print_each(client.subscribe_to_task(&from_value(params)?).await?).await
        }
        "CreateTaskPushNotificationConfig" => {
            print(client.create_push_config(&from_value(params)?).await?)
        }
        "GetTaskPushNotificationConfig" => {
            print(client.get_push_config(&from_value(params)?).await?)
        }
        "ListTaskPushNotificationConfigs" => {
            print(client.list_push_configs(&from_value(params)?).await?)
        }
        "DeleteTaskPushNotificationConfig" => {
            Ok(client.delete_push_config(&from_value(params)?).await?)
        }
        "GetExtendedAgentCard" => {
            print(client.get_extended_agent_card(&from_value(params)?).await?)
        }
        _ => Err(format!("there is no method {method}").into()),
    }
}

fn print(result: impl Serialize) -> Outcome {
    println!("{}", json!({ "result": serde_json::to_value(result)? }));
    Ok(())
}

async fn print_each(mut events: BoxStream<'static, Result<StreamResponse, A2AError>>) -> Outcome {
    while let Some(event) = events.next().await {
        print(event?)?;
    }
    Ok(())
}
