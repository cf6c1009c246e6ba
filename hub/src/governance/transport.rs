//! Reaches the operator's own programs, as a command or at a URL, for hooks and approvals.

use std::process::Stdio;

use bytes::Bytes;
use chrono::Utc;
use http::{HeaderMap, HeaderValue, Method, header};
use lazaret_identity::request_signature;
use lazaret_identity::vouch::Purpose;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use url::Url;

use super::Governor;
use crate::config::{Config, Hook, LONGEST_HOOK, RemoteCredential};

/// An answer may hold a whole reply, escaped.
const LARGEST_ANSWER: u64 = 64 << 20;
/// All that a command gets of the hub's environment, which may hold secrets.
const PASSED_ON: [&str; 4] = ["PATH", "HOME", "LANG", "TZ"];

/// Ends whatever a command has started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

async fn run(config: &Config, words: &[String], input: &[u8]) -> Result<Bytes, String> {
    let (program, arguments) = words.split_first().ok_or("it has no command")?;
    let program =
        if program.contains('/') { config.resolve(program.as_ref()) } else { program.into() };
    let mut command = tokio::process::Command::new(&program);
    command.args(arguments).current_dir(config.resolve("".as_ref())).env_clear();
    command.envs(PASSED_ON.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true);
    let mut child =
        command.spawn().map_err(|error| format!("cannot run {}: {error}", program.display()))?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let (mut stdin, stdout) =
        child.stdin.take().zip(child.stdout.take()).ok_or("it has no pipes")?;
    // A hook may answer without reading it all.
    let feed = async move { drop(stdin.write_all(input).await) };
    let mut answer = Vec::new();
    let mut stdout = stdout.take(LARGEST_ANSWER);
    let ((), read) = tokio::join!(feed, stdout.read_to_end(&mut answer));
    let status = read.and(child.wait().await).map_err(|error| error.to_string())?;
    // Its number may be another group's by now.
    group.0 = None;
    status.success().then(|| answer.into()).ok_or_else(|| format!("it ended with {status}"))
}

impl Governor {
    /// Sends signed JSON to a URL that the operator wrote.
    pub(super) async fn post(
        &self,
        config: &Config,
        url: &Url,
        credential: Option<&RemoteCredential>,
        body: Bytes,
    ) -> Result<Bytes, String> {
        let text = |error: &dyn ToString| error.to_string();
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let target = url.as_str().parse().map_err(|error| text(&error))?;
        let unsigned = request_signature::Request {
            method: &Method::POST,
            target: &target,
            headers: &headers,
            body: &body,
        };
        let key = self.keys.current(Purpose::Requests);
        let mut headers = request_signature::sign(unsigned, &[], &[&key], Utc::now())
            .map_err(|error| text(&error))?;
        if let Some(credential) = credential {
            headers.insert(credential.header.0.clone(), self.secrets.header(credential).await?);
        }
        let request =
            lazaret_net::Request::new(Method::POST, url.clone()).headers(headers).body(body);
        let request = request.timeout(LONGEST_HOOK).max_bytes(LARGEST_ANSWER).no_redirects();
        let client = config.written_client().map_err(|error| text(&error))?;
        let reply = client.send(request).await.map_err(|error| text(&error))?;
        match reply.status() {
            status if status.is_success() => reply.bytes().await.map_err(|error| text(&error)),
            status => Err(format!("it answered {status}")),
        }
    }

    /// What a hook answers, in a place from this partner's share.
    pub(super) async fn call_hook(
        &self,
        config: &Config,
        hook: &Hook,
        partner: &str,
        input: &Value,
    ) -> Result<Bytes, String> {
        let asking = async {
            let _place = self.hook_places.take(partner).await;
            let input = Bytes::from(format!("{input}\n"));
            match &hook.url {
                Some(url) => self.post(config, url, hook.credential.as_ref(), input).await,
                None => run(config, &hook.command, &input).await,
            }
        };
        let late = |_| format!("it gave no answer within {:?}", hook.timeout());
        tokio::time::timeout(hook.timeout(), asking).await.map_err(late)?
    }
}
