//! Draws a tree of tasks.

use serde_json::Value;

use super::output::counted;
use crate::log::Node;

fn word(value: &Value, pointer: &str) -> String {
    match value.pointer(pointer) {
        Some(Value::String(text)) => text.clone(),
        None | Some(Value::Null) => String::new(),
        Some(other) => other.to_string(),
    }
}

fn words(parts: &[&str]) -> String {
    parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

/// What is said under a task's name. `above` is the hub of the task that started it.
fn details(node: &Node, above: Option<&str>) -> Vec<String> {
    let (facts, mut lines) = (Value::Object(node.facts.clone()), Vec::new());
    let (text, all) = (
        |name| word(&facts, name),
        |name| facts.get(name).and_then(Value::as_array).into_iter().flatten(),
    );
    if above != Some(node.text("hub")) {
        lines.push(format!("hub {}", text("/hub")));
    }
    if above.is_none() {
        lines.push(
            format!("asked by {} {}", text("/caller/kind"), text("/caller/subject"))
                .replace("by did did:", "by did:"),
        );
        if ![String::new(), text("/task")].contains(&text("/terms/origin/task")) {
            let [subject, hub, task] =
                ["/terms/origin/subject", "/terms/origin/hub", "/terms/origin/task"].map(text);
            lines.push(format!("on behalf of {subject}, from task {task} on {hub}"));
        }
    }
    for sandbox in all("sandboxes") {
        let warning = sandbox.get("no_boundary").map_or("", |_| "no security boundary");
        let image = format!("image {}", word(sandbox, "/image"));
        lines.push(format!("ran on {}", words(&[&word(sandbox, "/tier"), &image, warning])));
    }
    for appraisal in all("appraisals") {
        let whose = match word(appraisal, "/kind").as_str() {
            "guest_appraisal" => "its VM",
            "agent_appraisal" => "the remote agent",
            _ => "its caller",
        };
        let simulated = appraisal.get("simulated").map_or("", |_| "SIMULATED");
        let [platform, measurement] =
            ["/platform", "/measurement"].map(|name| word(appraisal, name));
        lines.push(format!("{whose} attested: {}", words(&[simulated, &platform, &measurement])));
    }
    for left in &node.summary.left {
        let labels = left
            .labels
            .iter()
            .map(|label| format!("labelled {label}"))
            .collect::<Vec<_>>()
            .join(", ");
        let amount = counted(left.actions, &format!("{} action", left.effect));
        lines.push(format!("sent to {}: {}", left.to, words(&[&amount, &labels])));
    }
    lines.extend(
        node.summary.approvals.iter().map(|it| format!("approval {}: {}", it.approval, it.state)),
    );
    lines.extend(
        (node.summary.denied > 0)
            .then(|| format!("{} denied", counted(node.summary.denied, "action"))),
    );
    lines.extend(match text("/peer/receipt").as_str() {
        "none" => {
            Some(format!("NO RECEIPT from the remote agent {}", parenthesis(&text("/peer/why"))))
        }
        "invalid" => Some(format!(
            "FALSE RECEIPT from {} {}",
            text("/peer/hub"),
            parenthesis(&text("/peer/why"))
        )),
        _ => None,
    });
    lines.extend(
        (text("/acknowledged") == "false")
            .then(|| "the hub that asked has not acknowledged a receipt".into()),
    );
    lines.dedup();
    lines
}

fn parenthesis(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("({text})") }
}

fn draw(node: &Node, above: Option<&str>, [head, margin]: [&str; 2], into: &mut Vec<String>) {
    let state = node.text("state").trim_start_matches("TASK_STATE_").to_lowercase();
    let code = Some(node.text("code")).filter(|code| !["", &state].contains(code));
    let state = if state.is_empty() { "has not ended" } else { &state };
    let hop = Some(node.text("hop")).filter(|hop| !hop.is_empty()).map(|hop| format!("hop {hop}"));
    let simulated =
        node.facts.get("simulated").filter(|it| **it == true).map_or("", |_| "SIMULATED");
    let about = words(&[state, code.unwrap_or_default(), simulated, &hop.unwrap_or_default()]);
    into.push(format!("{head}{} {} ({about})", node.text("agent"), node.text("task")));
    let bar = if node.calls.is_empty() { "  " } else { "│ " };
    into.extend(
        details(node, above).iter().map(|line| format!("{margin}{bar}{}", line.trim_end())),
    );
    for (at, call) in node.calls.iter().enumerate() {
        let marks =
            if at + 1 == node.calls.len() { ["└─ ", "   "] } else { ["├─ ", "│  "] };
        let [head, margin] = marks.map(|mark| format!("{margin}{mark}"));
        draw(call, Some(node.text("hub")), [&head, &margin], into);
    }
}

/// Another hub has chosen some of the words, so none may add a line.
pub(super) fn tree(root: &Node) -> String {
    let mut lines = Vec::new();
    draw(root, None, ["", ""], &mut lines);
    lines.iter().map(|line| line.replace('\n', " ")).collect::<Vec<_>>().join("\n")
}
