//! A loopback TCP relay that can lose replies and break connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

#[derive(Default)]
struct Faults {
    drops_requests: AtomicBool,
    drops_replies: AtomicBool,
    broken: Notify,
}

pub struct Proxy {
    faults: Arc<Faults>,
    _relaying: JoinSet<()>,
}

impl Proxy {
    pub async fn start(address: &str, target: String) -> Self {
        let (listener, faults) = (TcpListener::bind(address).await.unwrap(), Arc::<Faults>::default());
        let shared = Arc::clone(&faults);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target.clone(), Arc::clone(&shared)));
            }
        };
        Self { faults, _relaying: JoinSet::from_iter([accept]) }
    }

    /// Until [`Self::reset`], what the server sends is lost.
    pub fn drop_replies(&self) {
        self.faults.drops_replies.store(true, SeqCst);
    }

    /// Until [`Self::reset`], nothing passes either way, and nobody is told.
    pub fn drop_everything(&self) {
        self.faults.drops_requests.store(true, SeqCst);
        self.drop_replies();
    }

    /// Breaks every connection. New ones work.
    pub fn reset(&self) {
        self.faults.broken.notify_waiters();
        self.faults.drops_requests.store(false, SeqCst);
        self.faults.drops_replies.store(false, SeqCst);
    }
}

async fn relay(client: TcpStream, target: String, faults: Arc<Faults>) {
    let broken = faults.broken.notified();
    let Ok(server) = TcpStream::connect(target).await else { return };
    [&client, &server].into_iter().for_each(|stream| drop(stream.set_nodelay(true)));
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    tokio::select! {
        biased;
        () = broken => {}
        () = pump(from_client, to_server, &faults.drops_requests) => {}
        () = pump(from_server, to_client, &faults.drops_replies) => {}
    }
}

async fn pump(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, drops: &AtomicBool) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(bytes @ 1..) = from.read(&mut buffer).await {
        if !drops.load(SeqCst) && to.write_all(&buffer[..bytes]).await.is_err() {
            return;
        }
    }
    if drops.load(SeqCst) {
        std::future::pending().await
    }
}
