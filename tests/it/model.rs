//! Random writes and restarts, compared with a model of what must be served.

use std::collections::BTreeSet;

use crate::rig::*;

on!(long so_it_does_in_directories: three_full, one_cache);
async fn so_it_does_in_directories(setup: Setup) {
    the_served_jwt_follows_the_model(setup).await;
}

on!(the_served_jwt_follows_the_model: one_url);
async fn the_served_jwt_follows_the_model(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut random = Random(setup.servers as u64 * 10 + setup.version as u64);
    let mut models = Vec::new();
    for n in 0..3 {
        models.push(Model::of(&rig, rig.account(&format!("modelled {n}")).await));
    }

    for step in 1..=160 {
        if step % 50 == 0 {
            match random.below(3) {
                0 => rig.ward.restart().await,
                1 => rig.nats.restart().await,
                _ => {
                    rig.ward.kill();
                    rig.ward.start().await;
                }
            }
            rig.settle().await;
        }
        let (n, user, action) = (random.below(3), random.below(4), ACTIONS[random.below(ACTIONS.len())]);
        println!("step {step}: {action:?} in account {n} with user {user}");
        models[n].act(&rig, action, user).await;
        for model in &mut models {
            model.compare(&rig).await;
        }
    }

    for model in &models {
        assert_eq!(rig.ward.served(&model.account.id).await, model.served);
        for user in &model.users {
            if model.state != "active" || model.revoked().contains(&user.id) {
                rig.nats.assert_refuses(user).await;
            } else {
                rig.nats.assert_admits(user).await;
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Push,
    PushRevoking,
    Replay,
    Revoke,
    Lift,
    Suspend,
    Resume,
    Delete,
}

const ACTIONS: [Action; 11] = {
    use Action::*;
    [Push, Push, PushRevoking, Replay, Revoke, Revoke, Lift, Suspend, Resume, Resume, Delete]
};

struct Model {
    account: Account,
    users: [User; 4],
    in_source: Option<String>,
    overlay: BTreeSet<String>,
    state: &'static str,
    /// The served JWT and its generation at the last comparison.
    served: String,
    generation: u64,
}

impl Model {
    fn of(rig: &Rig, account: Account) -> Self {
        Self {
            users: [(); 4].map(|()| account.user()),
            served: rig.sign(&account),
            account,
            in_source: None,
            overlay: BTreeSet::new(),
            state: "active",
            generation: 1,
        }
    }

    async fn act(&mut self, rig: &Rig, action: Action, user: usize) {
        let (api, id, user) = (&rig.api, self.account.id.clone(), self.users[user].clone());
        let deleted = self.state == "deleted";
        let reply = match action {
            Action::Push | Action::PushRevoking => {
                self.account.claims["nats"].as_object_mut().unwrap().remove("revocations");
                self.in_source = matches!(action, Action::PushRevoking).then(|| user.id.clone());
                match self.in_source {
                    Some(_) => self.account.revise_revoking(&user),
                    None => self.account.revise(),
                };
                api.push_with(&rig.sign(&self.account), if deleted { "?restore=true" } else { "" }).await.delivered();
                if deleted {
                    // Leaves no doubt about an account that was suspended when it was deleted.
                    api.resume(&id).await.delivered();
                    self.state = "active";
                }
                return;
            }
            Action::Delete => {
                api.delete_account(&id).await.delivered();
                self.state = "deleted";
                return;
            }
            Action::Lift if !self.overlay.contains(&user.id) || self.in_source == Some(user.id.clone()) => {
                return;
            }
            Action::Lift => api.lift(&id, &user.id).await,
            Action::Replay => rig.push(&self.account).await,
            Action::Revoke => api.revoke(&id, &user.id).await,
            Action::Suspend => api.suspend(&id).await,
            Action::Resume => api.resume(&id).await,
        };
        if deleted {
            reply.problem(410, "deleted");
            return;
        }
        reply.delivered();
        match action {
            Action::Lift => self.overlay.retain(|key| *key != user.id),
            Action::Revoke => self.overlay.extend([user.id]),
            Action::Suspend => self.state = "suspended",
            Action::Resume => self.state = "active",
            _ => {}
        }
    }

    async fn compare(&mut self, rig: &Rig) {
        let shown = rig.api.account(&self.account.id).await;
        let (served, generation) = (text(&shown["jwt"]), shown["generation"].as_u64().unwrap());
        assert_eq!(shown["state"], self.state);
        assert_eq!(is_locked(served), self.state != "active");
        if self.state == "active" {
            let (mut actual, mut source) = (substance_of(served), substance_of(&rig.sign(&self.account)));
            let take = |claims: &mut Value| claims["nats"].as_object_mut().unwrap().remove("revocations");
            let revocations = take(&mut actual).unwrap_or_default();
            take(&mut source);
            let revoked: BTreeSet<_> =
                revocations.as_object().into_iter().flat_map(|map| map.keys().cloned()).collect();
            assert_eq!(revoked, self.revoked());
            assert_eq!(actual, source);
        }
        if served != self.served {
            assert!(claims_of(served)["iat"].as_i64() > claims_of(&self.served)["iat"].as_i64());
            assert!(generation > self.generation);
        }
        assert!(generation >= self.generation);
        (self.served, self.generation) = (served.to_owned(), generation);
    }

    fn revoked(&self) -> BTreeSet<String> {
        self.overlay.iter().chain(&self.in_source).cloned().collect()
    }
}
