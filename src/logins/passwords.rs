//! Hashes and checks passwords: off the async threads, few at a time, and no password twice.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::Arc,
    time::Duration,
};

use argon2::{
    Argon2, Params,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use super::throttle::Throttle;
use crate::{
    claims::text::Secret,
    model::{Code, Denial, Failure, Reason},
};

const MAX_PASSWORD_BYTES: usize = 1024;
const MAX_THREADS: usize = 4;

/// Distinct checks that may wait for a thread. More could not be done before the servers give up.
const MAX_WAITING: usize = 128;

/// What an unknown name is checked against, so that it costs what a wrong password does. Nothing hashes to it.
const DECOY: &str = "$argon2id$v=19$m=19456,t=2,p=1$AAAAAAAAAAAAAAAAAAAAAA$AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

/// Stands for a name, its hash and a password. Its key exists only in this process.
type Attempt = [u8; 32];

/// `None` while it runs. Then whether the password is right, or that the check was shed.
type Check = watch::Receiver<Option<Result<bool, ()>>>;

pub struct Passwords {
    threads: Arc<Semaphore>,
    wrong_by_address: Throttle,
    /// Being shed tells a guesser that the password is not a remembered one. But right passwords are shed too, after a
    /// restart, so far more of that is allowed.
    shed_by_address: Throttle,
    key: [u8; 32],
    memory: Mutex<Memory>,
}

struct Memory {
    /// Apart, so that a flood of wrong passwords does not push out the right ones.
    right: Lately<50_000>,
    wrong: Lately<5_000>,
    running: HashMap<Attempt, Check>,
}

impl Passwords {
    pub fn new() -> Self {
        let mut key = [0; 32];
        getrandom::fill(&mut key).expect("the system gives random bytes");
        // Half the cores, so that other logins, lookups and pushes keep theirs.
        let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MAX_THREADS));
        let memory = Memory { right: Lately::default(), wrong: Lately::default(), running: HashMap::new() };
        Self {
            threads: Arc::new(Semaphore::new(threads)),
            wrong_by_address: Throttle::new(20, Duration::from_secs(2)),
            shed_by_address: Throttle::new(5_000, Duration::from_millis(20)),
            key,
            memory: Mutex::new(memory),
        }
    }

    /// The hash to store. It is `earlier` if that is this password's, so that repeating a request changes nothing.
    pub async fn hash(
        &self,
        name: &str,
        password: Secret,
        earlier: Option<String>,
        deadline: Instant,
    ) -> Result<String, Failure> {
        if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) {
            return Err(Failure::new(Code::Malformed, format!("a password has 1 to {MAX_PASSWORD_BYTES} bytes")));
        }
        let secret = password.clone();
        // bcrypt reads only 72 bytes, so it cannot say that a password is the same.
        let work = move || match earlier.filter(|hash| hash.starts_with("$argon2") && matches(hash, &secret)) {
            Some(hash) => Some(hash),
            None => Argon2::default().hash_password(secret.as_bytes()).ok().map(|hash| hash.to_string()),
        };
        let hash = self.on_a_thread(deadline, work).await.flatten();
        let hash =
            hash.ok_or_else(|| Failure::new(Code::Overloaded, "too many passwords are being hashed; try again"))?;
        self.memory.lock().right.insert(self.attempt(name, &hash, &password));
        Ok(hash)
    }

    /// Whether the password is right. Without a hash it is wrong, and takes as long to say so.
    pub async fn check(
        self: &Arc<Self>,
        name: &str,
        hash: Option<&str>,
        password: &Secret,
        address: &str,
        deadline: Instant,
    ) -> Result<bool, Denial> {
        // Before the memory of right passwords, which would otherwise answer any number of guesses.
        if [&self.wrong_by_address, &self.shed_by_address]
            .iter()
            .any(|throttle| throttle.is_throttled(address, Instant::now()))
        {
            return Err(Reason::Throttled.because("too many wrong or unchecked passwords came from this address"));
        }
        let (known, hash) = (hash.is_some(), hash.unwrap_or(DECOY));
        let attempt = self.attempt(name, hash, password);
        let mut check = {
            let mut memory = self.memory.lock();
            if memory.right.refresh(attempt) {
                return Ok(known);
            }
            // A client that retries an outdated password is not guessing, and must not throttle its neighbours.
            if memory.wrong.refresh(attempt) {
                return Ok(false);
            }
            match memory.running.get(&attempt) {
                Some(running) => running.clone(),
                None if memory.running.len() >= MAX_WAITING => watch::channel(Some(Err(()))).1,
                None => {
                    let (done, check) = watch::channel(None);
                    memory.running.insert(attempt, check.clone());
                    tokio::spawn(self.clone().run(
                        attempt,
                        (hash.to_owned(), password.clone()),
                        address.to_owned(),
                        deadline,
                        done,
                    ));
                    check
                }
            }
        };
        if *check.borrow() == Some(Err(())) {
            self.shed_by_address.count_failure(address, Instant::now());
        }
        let outcome = timeout_at(deadline, check.wait_for(Option::is_some))
            .await
            .ok()
            .and_then(Result::ok)
            .and_then(|outcome| *outcome);
        match outcome {
            Some(Ok(right)) => Ok(right && known),
            _ => Err(Reason::Overloaded.because("too many passwords are being checked")),
        }
    }

    async fn run(
        self: Arc<Self>,
        attempt: Attempt,
        (hash, password): (String, Secret),
        address: String,
        deadline: Instant,
        done: watch::Sender<Option<Result<bool, ()>>>,
    ) {
        let outcome = self.on_a_thread(deadline, move || matches(&hash, &password)).await;
        match outcome {
            Some(true) => {}
            Some(false) => self.wrong_by_address.count_failure(&address, Instant::now()),
            None => self.shed_by_address.count_failure(&address, Instant::now()),
        }
        let mut memory = self.memory.lock();
        match outcome {
            Some(true) => memory.right.insert(attempt),
            Some(false) => memory.wrong.insert(attempt),
            None => {}
        }
        memory.running.remove(&attempt);
        done.send_replace(Some(outcome.ok_or(())));
    }

    /// `None` if no thread is free in time.
    async fn on_a_thread<T: Send + 'static>(
        &self,
        deadline: Instant,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let thread = timeout_at(deadline, self.threads.clone().acquire_owned()).await.ok()?.ok()?;
        spawn_blocking(move || (work(), drop(thread)).0).await.ok()
    }

    fn attempt(&self, name: &str, hash: &str, password: &str) -> Attempt {
        let parts = [name, hash, password].into_iter();
        parts
            .fold(Sha256::new().chain_update(self.key), |digest, part| {
                digest.chain_update(part.len().to_le_bytes()).chain_update(part)
            })
            .finalize()
            .into()
    }
}

/// Refuses a hash that cannot be checked, or whose cost would hold up other logins.
pub fn check_imported(hash: &str) -> Result<(), Failure> {
    let is_affordable = match (hash.parse::<bcrypt::HashParts>(), PasswordHash::new(hash)) {
        (Ok(parts), _) => (4..=14).contains(&parts.get_cost()),
        (_, Ok(parsed)) if hash.starts_with("$argon2") && parsed.salt.is_some() && parsed.hash.is_some() => {
            let is_known = argon2::Algorithm::new(parsed.algorithm.as_str()).is_ok()
                && parsed.version.is_none_or(|version| argon2::Version::try_from(version).is_ok());
            is_known
                && Params::try_from(&parsed).is_ok_and(|params| params.m_cost() <= 128 * 1024 && params.t_cost() <= 10)
        }
        _ => false,
    };
    let detail =
        "password_hash must be bcrypt with a cost up to 14, or Argon2 in PHC form with up to 128 MiB and 10 passes";
    if is_affordable { Ok(()) } else { Err(Failure::new(Code::Malformed, detail)) }
}

fn matches(hash: &str, password: &str) -> bool {
    if hash.starts_with("$argon2") {
        PasswordHash::new(hash).is_ok_and(|hash| Argon2::default().verify_password(password.as_bytes(), &hash).is_ok())
    } else {
        bcrypt::verify(password, hash).unwrap_or(false)
    }
}

/// At least the `N` attempts that were seen last, and at most twice as many.
#[derive(Default)]
struct Lately<const N: usize> {
    newer: HashSet<Attempt>,
    older: HashSet<Attempt>,
}

impl<const N: usize> Lately<N> {
    fn insert(&mut self, attempt: Attempt) {
        if self.newer.len() >= N {
            self.older = mem::take(&mut self.newer);
        }
        self.newer.insert(attempt);
    }

    fn refresh(&mut self, attempt: Attempt) -> bool {
        if self.older.remove(&attempt) {
            self.insert(attempt);
        }
        self.newer.contains(&attempt)
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[tokio::test]
    async fn an_unknown_name_is_checked_at_the_cost_of_a_stored_hash() {
        let deadline = Instant::now() + Duration::from_secs(60);
        let stored = Passwords::new().hash("a", "secret".to_owned().into(), None, deadline).await.unwrap();
        let cost = |hash: &str| Params::try_from(&PasswordHash::new(hash).unwrap()).unwrap();
        assert_eq!(cost(DECOY), cost(&stored));
        check_imported(DECOY).unwrap();
    }

    #[tokio::test]
    async fn a_verified_password_needs_no_thread_and_any_other_is_shed_without_one() {
        let (passwords, soon) = (Arc::new(Passwords::new()), || Instant::now() + Duration::from_millis(20));
        let (hash, right) = (bcrypt::hash("secret", 4).unwrap(), "secret".to_owned().into());
        assert_eq!(passwords.check("a", Some(&hash), &right, "::1", soon() + Duration::from_secs(60)).await, Ok(true));

        passwords.threads.forget_permits(MAX_THREADS);
        for n in 0..30 {
            passwords.check("b", Some(&hash), &n.to_string().into(), "::1", Instant::now()).await.unwrap_err();
        }
        assert_eq!(passwords.check("a", Some(&hash), &right, "::1", soon()).await, Ok(true));
        for (hash, password) in [(Some(hash.as_str()), "other".to_owned().into()), (None, right)] {
            assert_eq!(
                passwords.check("a", hash, &password, "::1", soon()).await.unwrap_err().reason,
                Reason::Overloaded
            );
        }
    }

    #[test]
    fn a_hash_that_would_take_minutes_or_gigabytes_is_refused() {
        let bcrypt = bcrypt::hash("secret", 4).unwrap();
        check_imported(&bcrypt).unwrap();
        for hash in [
            bcrypt.replace("$04$", "$20$"),
            DECOY.replace("19456", "4194304"),
            DECOY.replace("t=2", "t=999"),
            DECOY.replace("2id", "2x"),
            "secret".into(),
        ] {
            assert!(check_imported(&hash).is_err(), "{hash}");
        }
    }
}
