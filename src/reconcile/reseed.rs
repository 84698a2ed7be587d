//! Seeds the log again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Reconciler, controller::Controller, report::ClusterStatus};
use crate::{
    accounts::Write,
    claims::text::scrub,
    log::{Inquiry, LogError},
    model::{Code, Failure, Hello, Question},
};

const POLL: Duration = Duration::from_millis(50);

/// Creating a stream takes an election, whatever the deadline of other writes.
const SHORTEST_RESEED: Duration = Duration::from_secs(10);

impl Reconciler {
    /// Succeeds when there is a log that this replica, and every other that can, has caught up with.
    pub async fn reseed(&self, write: &Write, force: bool) -> Result<ClusterStatus, Failure> {
        let config = self.config();
        let (Some((name, settings)), Some(replica)) = (config.replication(), self.services.log.replica()) else {
            return Err(Failure::new(Code::NotReplicated, "this claimward has no [replication] table"));
        };
        let controller = self.controller_for(write, name)?;
        let deadline = controller.cluster().deadline().max(Instant::now() + SHORTEST_RESEED);
        let all = || replica.peers.in_touch().into_iter().chain([replica.peers.hello()]).collect::<Vec<_>>();
        // One that has only just fallen behind is no reason to replace the log.
        let is_followed = replica.progress.catch_up().await.is_ok() || all().iter().any(Hello::is_current);
        // The replica that holds more than the log may not have found out yet.
        let is_contested = matches!(replica.progress.standing(), Err(LogError::Contested(_)));
        let is_needed = !is_followed || is_contested || all().iter().any(|hello| hello.is_beyond_log);
        let source = match (is_needed, force) {
            (false, _) => None,
            (true, true) => Some(replica.peers.hello()),
            (true, false) => Some(controller.choose_seed(&all(), settings.replicas)?),
        };
        write.describe(source.as_ref().map_or("the log is whole".into(), |source| format!("from {}", source.name)));
        match &source {
            Some(source) if source.name == replica.peers.name => self.services.log.reseed().await?,
            Some(source) => {
                let inquiry = |_: &_| Inquiry { replicas: [source.name.clone()].into(), question: Question::Reseed };
                self.services.log.ask(deadline, controller.cluster().link.changes(), inquiry).await?;
            }
            None => {}
        }
        loop {
            let all = all();
            let is_done = |hello: &Hello| match &source {
                Some(source) => has_taken_seed(hello, source, &all),
                None => hello.is_current(),
            };
            let Some(behind) = all.iter().find(|hello| !is_done(hello)) else { return self.status(name).await };
            if Instant::now() >= deadline {
                let cause = scrub(behind.problem.as_deref().unwrap_or_default());
                let detail = format!(
                    "seeding goes on, and the same request waits for it again (replica {}: {cause})",
                    behind.name
                );
                return Err(Failure::new(Code::NoQuorum, detail));
            }
            sleep(POLL).await;
        }
    }
}

/// Also true for a replica that cannot take it. While there is one, no other counts as caught up.
fn has_taken_seed(replica: &Hello, source: &Hello, all: &[Hello]) -> bool {
    // Until the source has read its seed back, it holds the history that it held before.
    let Some(seeded) = all.iter().find(|hello| hello.name == source.name).map(|hello| &hello.place) else {
        return false;
    };
    let is_left_out =
        |hello: &Hello| hello.place.holds.history != seeded.holds.history && !seeded.includes(&hello.place);
    let has_read_it =
        replica.place.holds.history == seeded.holds.history && (replica.is_current() || all.iter().any(is_left_out));
    seeded.holds.history != source.place.holds.history && (has_read_it || is_left_out(replica))
}

impl Controller {
    fn choose_seed(&self, heard: &[Hello], replicas: u8) -> Result<Hello, Failure> {
        const OR_FORCE: &str = "or send the command with --force to the replica whose data is to be kept";
        let refuse = |detail| Err(Failure::new(Code::CannotReseed, detail));
        let mut silent: Vec<String> =
            self.cluster().link.read(|link| link.roster.members().map(|member| member.replica().into()).collect());
        silent.retain(|name| heard.iter().all(|hello| hello.name != *name));
        if !silent.is_empty() || heard.len() < replicas.into() {
            let (count, names) = (heard.len(), silent.join(", "));
            return refuse(format!(
                "{count} replicas are in touch, and a silent one may be further ahead ({names}); start it, {OR_FORCE}"
            ));
        }
        self.services.log.check_names().map_err(|failure| Failure::new(Code::CannotReseed, failure.detail))?;
        match Hello::furthest_ahead(heard) {
            Some(source) => Ok(source.clone()),
            None => refuse(format!(
                "no replica has all that the others have; empty the data folders of those that are wrong, {OR_FORCE}"
            )),
        }
    }
}
