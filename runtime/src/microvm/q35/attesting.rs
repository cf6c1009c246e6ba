//! The hub's side of the gate: nothing but a challenge is written before the evidence has passed.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use lazaret_gate::tls::{self, Key};
use lazaret_gate::{Challenge, Proof, Welcome, did_key};
use lazaret_guest_protocol::frame;
use tokio::io::AsyncWriteExt;

use crate::error::Context;
use crate::microvm::{explain, greeting};
use crate::outcome::printable_within;
use crate::{Attested, ByteStream, Claim, Error, Examiner, Reference, Spec};

/// What every VM of one agent is held to.
pub(crate) struct Guard {
    pub(crate) examiner: Arc<dyn Examiner>,
    reference: Reference,
    simulated: bool,
    gpus: usize,
    ca_certificate: String,
}

impl Guard {
    pub(crate) fn of(spec: &Spec, reference: Reference) -> Result<Self, Error> {
        let unjudged = || Error::invalid("nobody is to appraise these VMs", "Set an `examiner`.");
        let tee = spec.confidential.as_ref().ok_or_else(unjudged)?;
        Ok(Self {
            examiner: tee.examiner.clone().ok_or_else(unjudged)?,
            reference,
            simulated: tee.simulated,
            gpus: spec.gpus.as_ref().map_or(0, |gpus| gpus.count.into()),
            ca_certificate: spec.ca_certificate.clone(),
        })
    }

    /// `key` is the one that the VM's launch named.
    pub(crate) async fn admit(
        &self,
        mut port: impl ByteStream + 'static,
        sandbox: &str,
        key: Arc<dyn Key>,
    ) -> Result<(Box<dyn ByteStream>, Arc<Attested>), Error> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other);
        let ask = async {
            let challenge = Challenge {
                hub: self.examiner.hub().into(),
                nonce: hex::encode(greeting::random::<32>()?),
                sandbox: sandbox.into(),
                hub_key: key.public(),
                time: now()?,
            };
            frame::write(&mut port, &challenge).await?;
            let answer: Result<Proof, String> = frame::read_opening(&mut port).await?;
            io::Result::Ok((challenge, answer))
        };
        let (Challenge { hub, nonce, sandbox, hub_key, .. }, answer) =
            ask.await.trying_to("challenge the machine")?;
        let proof = answer.map_err(|said| {
            Error::Unattested(format!("it says that {}", printable_within(1024, &said)))
        })?;
        let Self { reference, simulated, gpus, .. } = *self;
        let (evidence, theirs) = (proof.evidence, proof.key);
        let claim = Claim {
            hub,
            nonce,
            sandbox,
            key: did_key(&theirs),
            evidence,
            hub_key,
            reference,
            simulated,
            gpus,
        };
        let attested = Attested::judge(&*self.examiner, claim).await?;

        let (connector, name) = tls::connector(key, &theirs).trying_to("set up TLS")?;
        let mut channel = connector.connect(name, port).await.map_err(|error| {
            Error::Unattested(format!("it did not prove the key in its report ({error})"))
        })?;
        let welcome = async {
            let (entropy, ca_certificate) = (greeting::random()?, self.ca_certificate.clone());
            frame::write(&mut channel, &Welcome { time: now()?, entropy, ca_certificate }).await?;
            channel.flush().await?;
            greeting::answer(&mut channel).await
        };
        welcome.await.trying_to("greet the machine")?.map_err(|failure| explain(&failure))?;
        Ok((Box::new(channel), attested))
    }
}
