//! Blocking transactions on an etcd cluster, answered by whichever member can.

use std::time::Duration;

use etcd_client::{Client, ConnectOptions, KeyValue, KvClient, Txn, TxnOpResponse, TxnResponse};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::login::Login;
use crate::sys::{self, ReservedStdio, Time};
use crate::{Error, ErrorKind, Result};

/// After this much silence the next member is asked as well.
const PATIENCE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(50);
/// Checking a password costs etcd some 100 ms of a processor.
const PAUSE_AFTER_WRONG_PASSWORD: Duration = Duration::from_millis(500);
/// A page of sessions with many broken locks may pass the client's usual 4 MiB.
const MAX_ANSWER_BYTES: usize = 256 << 20;
/// Enough that lookups which hang for some members leave room for the others.
const MAX_LOOKUP_THREADS: usize = 64;

pub struct TxnAnswer {
    /// The transaction's guard held.
    pub succeeded: bool,
    pub revision: i64,
    /// What its read found, and whether a limit cut that short.
    pub found: Vec<KeyValue>,
    pub more: bool,
}

impl From<TxnResponse> for TxnAnswer {
    fn from(response: TxnResponse) -> Self {
        let (found, more) = match response.op_responses().pop() {
            Some(TxnOpResponse::Get(mut read)) => (read.take_kvs(), read.more()),
            _ => (Vec::new(), false),
        };
        let revision = response.header().map_or(0, |header| header.revision());
        Self { succeeded: response.succeeded(), revision, found, more }
    }
}

pub struct Members {
    urls: Vec<String>,
    login: Login,
    /// The member that answered last, and the connection on which it did. No other is kept: after
    /// a partition, an old connection can stay silent long after a new one would work.
    preferred: usize,
    connection: Option<KvClient>,
    /// Runs only inside `ask`. It is there until the drop.
    runtime: Option<Runtime>,
}

impl Members {
    pub fn new(urls: &[String], login: Login) -> Result<Self> {
        let _stdio = ReservedStdio::new();
        let runtime = Builder::new_current_thread()
            .enable_all()
            // Names are looked up on these threads. With one kept, no lookup fails for want of another.
            .thread_keep_alive(Duration::MAX)
            .max_blocking_threads(MAX_LOOKUP_THREADS)
            .build()
            .map_err(|cause| Error::system("start the etcd client", cause))?;
        let members =
            Self { urls: urls.into(), login, preferred: 0, connection: None, runtime: Some(runtime) };
        // On another thread, since the caller's may be running an async runtime of its own.
        let checker = sys::spawn("yfs-store", move || {
            members.runtime().spawn_blocking(|| {});
            members.check_urls()?;
            Ok(members)
        });
        checker
            .map_err(|cause| Error::system("start a thread", cause))?
            .join()
            // tokio panics if it cannot start its first thread.
            .map_err(|_| ErrorKind::Store.because("cannot start a thread for the etcd client"))?
    }

    /// Sends copies of `txn` to one member after another, until one answers or `deadline` passes.
    /// Any number of the copies may run, even after this returns.
    pub fn ask(&mut self, txn: &Txn, deadline: Time) -> Result<TxnAnswer> {
        let mut connection = self.connection.take();
        let mut causes = vec![String::from("no answer"); self.urls.len()];
        let _stdio = ReservedStdio::new();
        let runtime = self.runtime.as_ref().expect("it is taken only by the drop");
        let answered = runtime.block_on(async {
            let mut attempts = JoinSet::new();
            for member in
                (0..self.urls.len()).cycle().skip(self.preferred).take_while(|_| Time::now() < deadline)
            {
                // A token that has expired fails its attempt, and so the next one logs in again.
                let known = connection.take();
                if known.is_none() {
                    self.login.read_again();
                }
                let (fresh, txn) = (log_in(self.urls[member].clone(), self.login.clone()), txn.clone());
                attempts.spawn(async move { (member, attempt(known, fresh, txn).await) });
                match timeout(PATIENCE.min(deadline - Time::now()), attempts.join_next()).await {
                    Ok(Some(Ok((member, Ok(answer))))) => return Some((member, answer)),
                    Ok(Some(Ok((member, Err(error))))) => {
                        causes[member] = describe(&error);
                        let is_wrong = causes[member].contains("authentication failed");
                        let pause = if is_wrong { PAUSE_AFTER_WRONG_PASSWORD } else { PAUSE_AFTER_REFUSAL };
                        sleep(pause.min(deadline - Time::now())).await;
                    }
                    // The attempt panicked.
                    Ok(_) => sleep(PAUSE_AFTER_REFUSAL).await,
                    Err(_) => {}
                }
            }
            None
        });
        let Some((member, (connection, response))) = answered else {
            let causes =
                Vec::from_iter(self.urls.iter().zip(causes).map(|(url, cause)| format!("{url}: {cause}")));
            return Err(ErrorKind::Store.because(format!("cannot use etcd ({})", causes.join("; "))));
        };
        (self.preferred, self.connection) = (member, Some(connection));
        Ok(response.into())
    }

    /// Whether `txn` runs in time on the present connection. That is kept either way, since no
    /// descriptor may be left for another.
    pub fn ask_once(&self, txn: &Txn, patience: Duration) -> bool {
        let Some(mut connection) = self.connection.clone() else { return false };
        let answer = self.runtime().block_on(async { timeout(patience, connection.txn(txn.clone())).await });
        matches!(answer, Ok(Ok(_)))
    }

    fn check_urls(&self) -> Result<()> {
        for url in &self.urls {
            let refusal = |error| {
                ErrorKind::Invalid.because(format!("cannot use etcd at {url:?}: {}", describe(&error)))
            };
            // With no user this sends nothing: the connection is made by its first request.
            self.runtime().block_on(Client::connect([url], Some(anonymous(&self.login)))).map_err(refusal)?;
        }
        Ok(())
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("it is taken only by the drop")
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        // A plain drop would wait for name lookups that hang.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn anonymous(login: &Login) -> ConnectOptions {
    // A member without a quorum then refuses at once.
    let options = ConnectOptions::new().with_require_leader(true);
    match login.tls() {
        Some(tls) => options.with_tls(tls.clone()),
        None => options,
    }
}

async fn log_in(url: String, login: Login) -> Result<KvClient, etcd_client::Error> {
    let mut options = anonymous(&login);
    if let Some((user, password)) = login.user_and_password() {
        options = options.with_user(user, password);
    }
    let client = match Client::connect([&url], Some(options)).await {
        // So the servers can be given their password before etcd starts to ask for it.
        Err(error) if describe(&error).contains("authentication is not enabled") => {
            Client::connect([&url], Some(anonymous(&login))).await?
        }
        connected => connected?,
    };
    Ok(client.kv_client().max_decoding_message_size(MAX_ANSWER_BYTES))
}

async fn attempt(
    known: Option<KvClient>,
    fresh: impl Future<Output = Result<KvClient, etcd_client::Error>>,
    txn: Txn,
) -> Result<(KvClient, TxnResponse), etcd_client::Error> {
    let mut connection = match known {
        Some(connection) => connection,
        None => fresh.await?,
    };
    let response = connection.txn(txn).await?;
    Ok((connection, response))
}

/// The innermost cause, since the outer ones say only "transport error".
fn describe(error: &etcd_client::Error) -> String {
    let outer: &dyn std::error::Error = match error {
        etcd_client::Error::GRpcStatus(status) if std::error::Error::source(status).is_none() => {
            return status.message().escape_debug().to_string();
        }
        etcd_client::Error::GRpcStatus(status) => status,
        etcd_client::Error::TransportError(error) => error,
        other => other,
    };
    std::iter::successors(Some(outer), |error| error.source()).last().unwrap_or(outer).to_string()
}
