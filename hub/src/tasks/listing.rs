//! Lists a caller's tasks, a page at a time.

use a2a::{ListTasksRequest, ListTasksResponse, TaskState};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::Tasks;
use super::reading::detail;
use super::weight::Weight;
use crate::admission::Admitted;
use crate::refusal::{Kind, Refusal, Result};
use crate::store::{Detail, Filter};

const DEFAULT_PAGE: i32 = 50;
const LARGEST_PAGE: i32 = 100;
/// A page ends early once its tasks pass this many bytes.
const HEAVIEST_PAGE: usize = 32 << 20;

impl Tasks {
    pub(crate) async fn list(
        &self,
        admitted: &Admitted,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse> {
        if admitted.caller().is_anonymous() {
            let message = "an anonymous caller reaches a task only by its id";
            return Err(Kind::Unsupported.refuse("anonymous_listing", message));
        }
        let page_size = request.page_size.unwrap_or(DEFAULT_PAGE);
        if !(1..=LARGEST_PAGE).contains(&page_size) {
            return Err(Refusal::invalid_params(format!(
                "pageSize must be from 1 to {LARGEST_PAGE}"
            )));
        }
        let artifacts = request.include_artifacts.unwrap_or(false);
        let detail = Detail { artifacts, ..detail(request.history_length)? };
        let filter = Filter {
            context: request.context_id.filter(|id| !id.is_empty()),
            state: request.status.filter(|state| *state != TaskState::Unspecified),
            updated_since: request.status_timestamp_after,
            after: request
                .page_token
                .filter(|t| !t.is_empty())
                .as_deref()
                .map(read_token)
                .transpose()?,
        };

        let most = page_size.unsigned_abs();
        let (found, total) = self.store.tasks(&admitted.scope(), &filter, most + 1).await?;
        let (mut tasks, mut weight, mut last) = (Vec::new(), 0, None);
        for stored in found.iter().take(most as usize) {
            let task = match self.find(admitted, &stored.task.id, detail).await {
                // Its agent has refused it in the meantime.
                Err(refusal) if refusal.kind == Kind::TaskNotFound => continue,
                task => task?,
            };
            weight += Weight::of(&task).memory;
            tasks.push(task);
            last = Some(&stored.cursor);
            if weight > HEAVIEST_PAGE {
                break;
            }
        }
        let next = last.filter(|last| found.last().is_some_and(|end| end.cursor != **last));
        let next_page_token = next.map(|(at, id)| URL_SAFE_NO_PAD.encode(format!("{at} {id}")));
        Ok(ListTasksResponse {
            tasks,
            next_page_token: next_page_token.unwrap_or_default(),
            page_size,
            total_size: total.try_into().unwrap_or(i32::MAX),
        })
    }

    /// The id of the task that a message has just started. An agent's direct reply does not name it.
    pub(crate) async fn started_by(
        &self,
        admitted: &Admitted,
        context: Option<String>,
        message_id: &str,
    ) -> Result<String> {
        let (scope, filter) = (admitted.scope(), Filter { context, ..Filter::default() });
        let (latest, _) = self.store.tasks(&scope, &filter, LARGEST_PAGE.unsigned_abs()).await?;
        for stored in latest {
            let detail = Detail { history: None, artifacts: false };
            let task = self.store.task(&scope, &stored.task.id, detail).await?;
            let first = task.and_then(|task| task.history?.into_iter().next());
            if first.is_some_and(|first| first.message_id == message_id) {
                return Ok(stored.task.id);
            }
        }
        Err(Refusal::internal("the task that a message started is not in its context"))
    }
}

/// A token is only a place in the order. The scope comes from admission, so it opens nothing.
fn read_token(token: &str) -> Result<(i64, String)> {
    let read = || {
        let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let (at, id) = text.split_once(' ')?;
        Some((at.parse().ok()?, id.into()))
    };
    read().ok_or_else(|| Refusal::invalid_params("pageToken is not one that this hub gave out"))
}
