//! The processes of one run, and the links between them.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU16, Ordering::SeqCst};
use std::time::Duration;

use mrmq_client::Client;
use mrmq_client::admin::BrokerStatus;
use mrmq_integration_tests::{Proxy, steady_address};
use mrmq_proto::transport::Connection;
use mrmq_proto::v1::{GetStatusRequest, Role};

use crate::child::{Child, Order};
use crate::history::History;
use crate::plan::{Flush, Mode, Shape};
use crate::workload::BROKER_GROUPS;

pub const RETENTION: Duration = Duration::from_secs(6);

/// Two name servers, and then the brokers.
static ADDRESSES: LazyLock<[String; 6]> = LazyLock::new(|| std::array::from_fn(|_| steady_address()));

pub struct Broker {
    pub child: Child,

    pub data_dir: PathBuf,
    pub platter: PathBuf,
    pub skew_ms: AtomicI64,
    pub from_clients: Proxy,
    pub from_brokers: Proxy,
    pub to_nameservers: [Proxy; 2],
    settings: Vec<String>,
    /// It passes through no proxy.
    direct: Connection,
}

pub struct Cluster {
    pub mode: Mode,
    /// Each group's are together.
    pub brokers: Vec<Broker>,
    pub nameservers: [Child; 2],
    pub producers: [Child; 2],
    pub consumers: [Child; 2],
    /// Of each producer's present process.
    pub producer_serials: [AtomicU16; 2],
    pub history: History,
    pub mq: Client,
    rate: u32,
}

impl Broker {
    async fn new(dir: &Path, Mode { shape, flush }: Mode, group: usize, id: usize) -> Self {
        let (name, address) = (format!("{}{id}", BROKER_GROUPS[group]), &ADDRESSES[2 + 2 * group + id]);
        let proxy = async |target: &String| Proxy::start("127.0.0.1:0", target.clone()).await;
        let (from_clients, from_brokers) = (proxy(address).await, proxy(address).await);
        let to_nameservers = [proxy(&ADDRESSES[0]).await, proxy(&ADDRESSES[1]).await];
        // A name server does not take this spelling for loopback, so it gives brokers the other address.
        let nameservers =
            to_nameservers.each_ref().map(|proxy| format!("127.1:{}", proxy.address.port())).join(";");
        let role = match (id, shape) {
            (0, Shape::SyncPairs) => "SYNC_MASTER",
            (0, _) => "ASYNC_MASTER",
            _ => "SLAVE",
        };
        let data_dir = dir.join(&name);
        std::fs::create_dir(&data_dir).unwrap();
        let settings = vec![
            format!("brokerName={}", BROKER_GROUPS[group]),
            format!("brokerRole={role}"),
            format!("flushDiskType={}", if flush == Flush::Sync { "SYNC_FLUSH" } else { "ASYNC_FLUSH" }),
            format!("storePathRootDir={}", data_dir.display()),
            format!("listenPort={}", address.rsplit(':').next().unwrap()),
            format!("advertisedPort={}", from_brokers.address.port()),
            format!("publishedAddress={}", from_clients.address),
            format!("namesrvAddr={nameservers}"),
            format!("fileReservedTime={}s", RETENTION.as_secs()),
            "mappedFileSizeCommitLog=262144".into(),
            "transactionTimeOut=500".into(),
            "transactionCheckInterval=500".into(),
            "transactionCheckMax=1000".into(),
        ];
        Self {
            platter: data_dir.with_extension("platter"),
            child: Child::new(dir, name),
            skew_ms: 0.into(),
            direct: Connection::to(address).unwrap(),
            data_dir,
            from_clients,
            from_brokers,
            to_nameservers,
            settings,
        }
    }

    pub fn start(&self, orders: &[Order]) {
        let orders = serde_json::json!([&[Order::SetSkewMs(self.skew_ms.load(SeqCst))], orders].concat());
        let own = ["broker".into(), self.platter.display().to_string(), orders.to_string()];
        self.child.start(&[&own[..], &self.settings].concat());
    }

    pub async fn status(&self) -> Option<BrokerStatus> {
        let asked = tokio::time::timeout(Duration::from_secs(2), async {
            self.direct.admin().get_status(GetStatusRequest {}).await
        });
        Some(asked.await.ok()?.ok()?.into_inner())
    }
}

impl Cluster {
    /// Starts the servers, and no client.
    pub async fn start(dir: &Path, mode: Mode, rate: u32) -> Self {
        let mut brokers = Vec::new();
        for index in 0..mode.shape.groups() * mode.shape.copies() {
            brokers
                .push(Broker::new(dir, mode, index / mode.shape.copies(), index % mode.shape.copies()).await);
        }
        let two = |name: &str| [0, 1].map(|index| Child::new(dir, format!("{name}{index}")));
        let cluster = Self {
            nameservers: two("nameserver"),
            producers: two("producer"),
            consumers: two("consumer"),
            producer_serials: [0.into(), 1.into()],
            history: History::default(),
            mq: Client::new(&ADDRESSES[..2].join(";")).unwrap(),
            mode,
            brokers,
            rate,
        };
        (0..2).for_each(|index| cluster.start_nameserver(index));
        cluster.brokers.iter().for_each(|broker| broker.start(&[]));
        cluster
    }

    pub fn start_nameserver(&self, index: usize) {
        self.nameservers[index].start(&["nameserver".into(), ADDRESSES[index].clone()]);
    }

    pub fn start_producer(&self, index: usize) {
        let serial = self.producer_serials[index].fetch_add(2, SeqCst) + 2;
        let arguments =
            ["producer".into(), ADDRESSES[..2].join(";"), serial.to_string(), (self.rate / 2).to_string()];
        self.history.follow(self.producers[index].start(&arguments));
    }

    pub fn start_consumer(&self, index: usize) {
        self.history.follow(self.consumers[index].start(&[
            "consumer".into(),
            ADDRESSES[..2].join(";"),
            index.to_string(),
        ]));
    }

    pub fn children(&self) -> impl Iterator<Item = &Child> {
        let brokers = self.brokers.iter().map(|broker| &broker.child);
        brokers.chain(&self.nameservers).chain(&self.producers).chain(&self.consumers)
    }

    pub fn group(&self, group: usize) -> &[Broker] {
        self.brokers.chunks(self.mode.shape.copies()).nth(group).unwrap()
    }

    /// Each group's master, by its place in the group, if it is well and its slave has all that it had when asked.
    pub async fn masters(&self) -> Result<Vec<usize>, String> {
        let mut masters = Vec::new();
        for group in 0..self.mode.shape.groups() {
            let mut statuses = Vec::new();
            for broker in self.group(group) {
                statuses.push(broker.status().await.ok_or(format!("{} does not answer", broker.child.name))?);
            }
            let is_master = |status: &BrokerStatus| {
                status.broker.as_ref().is_some_and(|broker| broker.role() == Role::Master)
            };
            let is_well = |status: &BrokerStatus| {
                status.problem.is_empty() && status.failure.is_empty() && !status.alone
            };
            let master = statuses.iter().position(is_master).filter(|index| {
                let master = &statuses[*index];
                statuses.iter().all(is_well)
                    && master.broker_groups.len() == self.mode.shape.groups()
                    && master.slaves.len() + 1 == statuses.len()
                    && master.slaves.iter().all(|slave| slave.lag_bytes < 64 << 10)
            });
            masters.push(master.ok_or(format!("{} is not well: {statuses:?}", BROKER_GROUPS[group]))?);
        }
        Ok(masters)
    }
}
