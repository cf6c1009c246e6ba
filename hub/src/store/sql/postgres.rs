//! PostgreSQL. Nothing waits for it without a deadline, since a lost network says nothing.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgArguments, PgConnectOptions, PgListener, PgPoolOptions, PgRow, PgSslMode};
use sqlx::{AssertSqlSafe, Connection as _, PgConnection, Postgres, Row, TypeInfo, ValueRef};

use super::{Error, Query, Result, Value};

const CONNECTING: Duration = Duration::from_secs(3);
const STATEMENT: Duration = Duration::from_secs(15);
/// A replica that is cut off in the middle of a transaction must let go of its locks.
const SESSION: &str = "
    SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '10s'; SET jit = off;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'";

/// A database and the means to log in to it.
#[derive(Clone)]
pub(crate) struct Server(Arc<PgConnectOptions>);

#[derive(Debug)]
pub(in crate::store) struct Connection {
    /// `None` once a statement has been given up on.
    open: Option<PgConnection>,
    patience: Duration,
}

impl Server {
    /// What the URL leaves out comes from libpq's variables. Off this machine, the server must
    /// prove its name unless the operator has chosen an `sslmode`.
    pub(crate) fn parse(url: &str) -> Result<Self, String> {
        let parsed = url::Url::parse(url).map_err(|error| format!("it is no URL: {error}"))?;
        if !matches!(parsed.scheme(), "postgres" | "postgresql") {
            return Err("it must start with postgres://".into());
        }
        let mut options: PgConnectOptions = url.parse().map_err(|error| format!("{error}"))?;
        let is_chosen =
            parsed.query_pairs().any(|(name, _)| name == "sslmode" || name == "ssl-mode")
                || std::env::var_os("PGSSLMODE").is_some();
        let host = options.get_host().trim_matches(['[', ']']);
        let is_local = options.get_socket().is_some()
            || host.starts_with('/')
            || host == "localhost"
            || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback());
        if !is_chosen && !is_local {
            options = options.ssl_mode(PgSslMode::VerifyFull);
        }
        Ok(Self(options.application_name("lazaret").statement_cache_capacity(256).into()))
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        let connecting = async {
            let mut open = PgConnection::connect_with(&self.0).await?;
            sqlx::raw_sql(SESSION).execute(&mut open).await?;
            Ok(Connection { open: Some(open), patience: STATEMENT })
        };
        tokio::time::timeout(CONNECTING, connecting).await.map_err(|_| Error::Late)?
    }

    /// Calls `heard` for each `NOTIFY` on a channel, until the connection is lost or long silent.
    pub(in crate::store) async fn listen(&self, channel: &str, heard: impl Fn()) -> Result<()> {
        let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(CONNECTING);
        let pool = pool.connect_lazy_with(PgConnectOptions::clone(&self.0));
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.listen(channel).await?;
        while let Ok(next) = tokio::time::timeout(4 * STATEMENT, listener.try_recv()).await
            && next?.is_some()
        {
            heard();
        }
        Ok(())
    }
}

/// Never with its password.
impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (host, port, user) = (self.0.get_host(), self.0.get_port(), self.0.get_username());
        write!(f, "postgres://{user}@{host}:{port}/{}", self.0.get_database().unwrap_or(user))
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// Its texts cannot hold NUL, which a caller's ids can. So U+0001 escapes that, and itself.
fn escaped(text: String) -> String {
    match text.contains(['\0', '\x01']) {
        true => text.replace('\x01', "\x011").replace('\0', "\x010"),
        false => text,
    }
}

fn unescaped(text: String) -> String {
    match text.contains('\x01') {
        true => text.replace("\x010", "\0").replace("\x011", "\x01"),
        false => text,
    }
}

fn bound(query: Query) -> sqlx::query::Query<'static, Postgres, PgArguments> {
    let is_listing = !query.text.contains("unnest");
    // A null is written out, since as an argument it would need the type of its column.
    let text = query.rewritten(|number, value| match value {
        Value::Null => "NULL".into(),
        Value::Integers(_) | Value::Texts(_) | Value::Blobs(_) if is_listing => {
            format!("(SELECT unnest(${number}))")
        }
        _ => format!("${number}"),
    });
    query.arguments.into_iter().fold(sqlx::query(AssertSqlSafe(text)), |query, value| match value {
        Value::Null => query.bind(None::<i64>),
        Value::Integer(number) => query.bind(number),
        Value::Text(text) => query.bind(escaped(text)),
        Value::Bytes(bytes) => query.bind(bytes),
        Value::Integers(all) => query.bind(all),
        Value::Texts(all) => query.bind(all.into_iter().map(escaped).collect::<Vec<_>>()),
        Value::Blobs(all) => query.bind(all),
    })
}

fn cell(row: &PgRow, at: usize) -> Result<Value> {
    let raw = row.try_get_raw(at)?;
    Ok(match raw.type_info().name() {
        _ if raw.is_null() => Value::Null,
        "INT8" => Value::Integer(row.try_get(at)?),
        "INT4" => Value::Integer(row.try_get::<i32, _>(at)?.into()),
        "BOOL" => row.try_get::<bool, _>(at)?.into(),
        "BYTEA" => Value::Bytes(row.try_get(at)?),
        _ => Value::Text(unescaped(row.try_get(at)?)),
    })
}

/// Runs one of sqlx's futures on the connection, and drops that if it is late or is cancelled.
macro_rules! in_time {
    ($this:ident, |$open:ident| $work:expr) => {{
        let mut $open = $this.open.take().ok_or(Error::Late)?;
        let done = tokio::time::timeout($this.patience, $work).await.map_err(|_| Error::Late)?;
        $this.open = Some($open);
        done?
    }};
}

impl Connection {
    pub(super) async fn be_patient(&mut self) -> Result<()> {
        self.patience = Duration::MAX;
        let script = "SET idle_in_transaction_session_timeout = 0; SET lock_timeout = 0";
        self.script(script).await.map(drop)
    }

    pub(super) async fn script(&mut self, text: &str) -> Result<usize> {
        let script = sqlx::raw_sql(AssertSqlSafe(text.to_owned()));
        Ok(in_time!(self, |open| script.fetch_all(&mut open)).len())
    }

    pub(super) async fn run(&mut self, query: Query) -> Result<u64> {
        Ok(in_time!(self, |open| bound(query).execute(&mut open)).rows_affected())
    }

    pub(super) async fn all(&mut self, query: Query) -> Result<Vec<Vec<Value>>> {
        let rows = in_time!(self, |open| bound(query).fetch_all(&mut open));
        rows.iter().map(|row| (0..row.len()).map(|at| cell(row, at)).collect()).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_text_comes_back_as_it_was_and_is_stored_without_nul() {
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..2000 {
            let text: String =
                (0..8).map(|_| ['\0', '\x01', '0', '1', 'é'][random.random_range(0..5)]).collect();
            let stored = escaped(text.clone());
            assert!(!stored.contains('\0'));
            assert_eq!(unescaped(stored), text);
        }
    }

    #[test]
    fn a_server_elsewhere_must_prove_its_name_unless_the_operator_says_otherwise() {
        let must_prove = |url| {
            let server = Server::parse(url).unwrap();
            assert!(!format!("{server} {server:?}").contains("hunter2"));
            matches!(server.0.get_ssl_mode(), PgSslMode::VerifyFull)
        };
        assert!(must_prove("postgres://hub:hunter2@db.example/hub"));
        assert!(!must_prove("postgres://hub@db.example/hub?sslmode=disable"));
        assert!(!must_prove("postgres://hub@127.0.0.1/hub"));
    }
}
