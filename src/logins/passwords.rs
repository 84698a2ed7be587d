//! Hashes and checks passwords: off the async threads, few at a time, and no password twice.

use std::{collections::HashMap, sync::Arc, time::Duration};

use argon2::{
    Argon2, Params,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use hashlink::LruCache;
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
const CACHED_RIGHT: usize = 50_000;
const CACHED_WRONG: usize = 5_000;

/// Distinct checks that may wait for a thread. More could not be done before the servers give up.
const MAX_WAITING: usize = 128;

/// An unknown name is checked against this, so that timing does not show which names exist. Nothing hashes to it.
const DUMMY_HASH: &str =
    "$argon2id$v=19$m=19456,t=2,p=1$AAAAAAAAAAAAAAAAAAAAAA$AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

/// A digest of a name, its hash and a password, under a key that exists only in this process.
type AttemptId = [u8; 32];

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Right,
    Wrong,
    /// No thread was free in time, so the password was not checked.
    Shed,
}

pub struct Passwords {
    threads: Arc<Semaphore>,
    wrong_by_address: Throttle,
    /// A guesser who is shed learns that the guess is not in the cache of right passwords, so shedding is throttled too.
    /// Its allowance is far larger, because right passwords are also shed after a restart.
    shed_by_address: Throttle,
    key: [u8; 32],
    cache: Mutex<Cache>,
}

struct Cache {
    /// Separate from `wrong`, so that a flood of wrong passwords does not evict the right ones.
    right: LruCache<AttemptId, ()>,
    wrong: LruCache<AttemptId, ()>,
    /// Logins with the same name and password share one check. Each has `None` until it ends.
    running: HashMap<AttemptId, watch::Receiver<Option<Outcome>>>,
}

impl Passwords {
    pub fn new() -> Self {
        let mut key = [0; 32];
        getrandom::fill(&mut key).expect("the system gives random bytes");
        // Half the cores, so that other logins, lookups and pushes keep theirs.
        let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MAX_THREADS));
        let cache =
            Cache { right: LruCache::new(CACHED_RIGHT), wrong: LruCache::new(CACHED_WRONG), running: HashMap::new() };
        Self {
            threads: Arc::new(Semaphore::new(threads)),
            wrong_by_address: Throttle::new(20, Duration::from_secs(2)),
            shed_by_address: Throttle::new(5_000, Duration::from_millis(20)),
            key,
            cache: Mutex::new(cache),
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
        self.cache.lock().right.insert(self.attempt_id(name, &hash, &password), ());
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
        // The throttle comes before the cache, or a throttled guesser could try any number of guesses against the cache.
        if [&self.wrong_by_address, &self.shed_by_address]
            .iter()
            .any(|throttle| throttle.is_throttled(address, Instant::now()))
        {
            return Err(Reason::Throttled.because("too many wrong or unchecked passwords came from this address"));
        }
        let (known, hash) = (hash.is_some(), hash.unwrap_or(DUMMY_HASH));
        let attempt = self.attempt_id(name, hash, password);
        let mut check = {
            let mut cache = self.cache.lock();
            if cache.right.get(&attempt).is_some() {
                return Ok(known);
            }
            // A client that retries an outdated password is not guessing, and must not throttle its neighbours.
            if cache.wrong.get(&attempt).is_some() {
                return Ok(false);
            }
            match cache.running.get(&attempt) {
                Some(running) => running.clone(),
                None if cache.running.len() >= MAX_WAITING => watch::channel(Some(Outcome::Shed)).1,
                None => {
                    let (done, check) = watch::channel(None);
                    cache.running.insert(attempt, check.clone());
                    tokio::spawn(self.clone().run_check(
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
        if *check.borrow() == Some(Outcome::Shed) {
            self.shed_by_address.count_failure(address, Instant::now());
        }
        let outcome = timeout_at(deadline, check.wait_for(Option::is_some))
            .await
            .ok()
            .and_then(Result::ok)
            .and_then(|outcome| *outcome);
        match outcome {
            Some(Outcome::Right) => Ok(known),
            Some(Outcome::Wrong) => Ok(false),
            Some(Outcome::Shed) | None => Err(Reason::Overloaded.because("too many passwords are being checked")),
        }
    }

    async fn run_check(
        self: Arc<Self>,
        attempt: AttemptId,
        (hash, password): (String, Secret),
        address: String,
        deadline: Instant,
        done: watch::Sender<Option<Outcome>>,
    ) {
        let outcome = match self.on_a_thread(deadline, move || matches(&hash, &password)).await {
            Some(true) => Outcome::Right,
            Some(false) => Outcome::Wrong,
            None => Outcome::Shed,
        };
        match outcome {
            Outcome::Right => {}
            Outcome::Wrong => self.wrong_by_address.count_failure(&address, Instant::now()),
            Outcome::Shed => self.shed_by_address.count_failure(&address, Instant::now()),
        }
        let mut cache = self.cache.lock();
        match outcome {
            Outcome::Right => _ = cache.right.insert(attempt, ()),
            Outcome::Wrong => _ = cache.wrong.insert(attempt, ()),
            Outcome::Shed => {}
        }
        cache.running.remove(&attempt);
        done.send_replace(Some(outcome));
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

    fn attempt_id(&self, name: &str, hash: &str, password: &str) -> AttemptId {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_unknown_name_is_checked_at_the_cost_of_a_stored_hash() {
        let deadline = Instant::now() + Duration::from_secs(60);
        let stored = Passwords::new().hash("a", "secret".to_owned().into(), None, deadline).await.unwrap();
        let cost = |hash: &str| Params::try_from(&PasswordHash::new(hash).unwrap()).unwrap();
        assert_eq!(cost(DUMMY_HASH), cost(&stored));
        check_imported(DUMMY_HASH).unwrap();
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
            DUMMY_HASH.replace("19456", "4194304"),
            DUMMY_HASH.replace("t=2", "t=999"),
            DUMMY_HASH.replace("2id", "2x"),
            "secret".into(),
        ] {
            assert!(check_imported(&hash).is_err(), "{hash}");
        }
    }
}
