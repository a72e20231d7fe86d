//! `mrmq health`

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use mrmq_transport::{Connection, DEFAULT_NAMESERVER, describe};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::output::print_line;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Succeed if a server answers gRPC's health check, as a container's probe needs
#[derive(Args)]
#[command(after_help = "Example:\n  mrmq health 127.0.0.1:10911")]
pub(super) struct Health {
    /// One of these must be serving
    #[arg(value_name = "ADDR", default_values = [DEFAULT_NAMESERVER, "127.0.0.1:10911"])]
    addresses: Vec<String>,
}

impl Health {
    pub(super) async fn run(self) -> Result<()> {
        let mut causes = Vec::new();
        for address in self.addresses {
            let mut client = HealthClient::new(Connection::to(&address)?);
            let cause =
                match tokio::time::timeout(TIMEOUT, client.check(HealthCheckRequest::default()))
                    .await
                {
                    Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => {
                        return Ok(print_line(format_args!("{address} is serving"))?);
                    }
                    Ok(Ok(_)) => "it has stopped taking writes".into(),
                    Ok(Err(status)) => describe(&status),
                    Err(_) => "it does not answer".into(),
                };
            causes.push(format!("{address}: {cause}"));
        }
        bail!("{}", causes.join("; "))
    }
}
