//! Generated mappings go to claimward and to a server of their own. claimward refuses those that the server drops.

use crate::callout::harness::*;

on!(a_mapping_that_servers_drop_is_refused_by_name_however_it_comes: one_url);
async fn a_mapping_that_servers_drop_is_refused_by_name_however_it_comes(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let twice = json!([{"subject": "y", "weight": 50}, {"subject": "y", "weight": 50}]);
    for destinations in [json!([{"subject": "y.{{wildcard(2)}}"}]), twice] {
        let (claims, mut revised) = (json!({"nats": {"mappings": {"x.*": destinations}}}), account.clone());
        revised.revise().claims["nats"]["mappings"] = claims["nats"]["mappings"].clone();
        for reply in [
            rig.push(&revised).await,
            rig.api.patch(&account.id, claims.clone()).await,
            rig.api.send("PUT", &format!("/v1/accounts/{}/claims", account.id), claims.clone()).await,
            rig.api.create(json!({"name": "new", "claims": claims})).await,
        ] {
            assert!(text(&reply.problem(422, "invalid_claims")["detail"]).starts_with("nats.mappings[\"x.*\"]"));
        }
    }
    assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
}

on!(claimward_refuses_exactly_the_mappings_that_a_server_does_not_apply: one_url);
async fn claimward_refuses_exactly_the_mappings_that_a_server_does_not_apply(setup: Setup) {
    let knob = |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let (first, cases) = (knob("DIFFERENTIAL_SEED", 0), knob("DIFFERENTIAL_CASES", 150));
    let rig = Rig::start(setup).await;
    let mut judge =
        Cluster::new(&rig.folder, "judge", Setup::one_full(setup.version), rig.nats.operator.clone(), String::new());
    judge.start().await;
    let (mut applied, mut differences) = (0, Vec::new());

    for seed in first..first + cases {
        let (source, destinations) = Generator(Random(seed)).mapping();
        let mut account = Account::named(&format!("seed-{seed}"));
        account.claims["nats"]["mappings"] = json!({&source: destinations});
        let jwt = rig.sign(&account);
        let by_server = async {
            std::fs::write(judge[0].jwt_file(&account.id), &jwt).unwrap();
            // Asking for an account's connections makes the server load it.
            judge[0].monitor(&format!("/connz?acc={}", account.id)).await;
            let loaded = judge[0].monitor(&format!("/accountz?acc={}", account.id)).await;
            loaded["account_detail"]["mappings"].get(&source).is_some()
        };
        let (reply, is_applied) = tokio::join!(rig.api.push(&jwt), by_server);
        // 2.10 takes these, and then cuts the number to 32 bits or divides by zero.
        let is_misapplied = matches!(setup.version, Version::Oldest)
            && ["4294967297", "artition(0,"].iter().any(|part| destinations.to_string().contains(part));
        let agrees = match reply.status {
            200 => is_applied,
            422 => text(&reply.json["detail"]).starts_with("nats.mappings[") && (!is_applied || is_misapplied),
            _ => false,
        };
        applied += u64::from(is_applied);
        if !agrees {
            differences.push(format!("seed {seed}: {source:?}: {destinations}; applied: {is_applied}; {reply:.300}"));
        }
    }

    assert!(differences.is_empty(), "{} differences:\n{}", differences.len(), differences.join("\n"));
    assert!((cases / 5..cases * 4 / 5).contains(&applied), "the cases are one-sided: {applied} applied");
}

struct Generator(Random);

impl Generator {
    fn mapping(&mut self) -> (String, Value) {
        let odd = ["$1", "$x", "{{wildcard(1)}}", "{{left(1,1)}}", "{{x}}", ">", "a\tb", "a*", "é"];
        let tokens = (0..=self.0.below(3)).map(|_| self.mostly(&["a", "*", "*"], 15, &odd)).collect::<Vec<_>>();
        let tail = self.mostly(&[""], 4, &[".>"]);
        let (source, count) = (tokens.join(".") + tail, self.mostly(&[1, 1, 2], 8, &[0, 3]));
        let destinations = (0..count).map(|_| {
            let tokens = (0..=self.0.below(2)).map(|_| self.token()).collect::<Vec<_>>();
            let subject = tokens.join(".") + self.mostly(&[tail], 15, &["", ".>"]);
            json!({
                "subject": self.mostly(&[&subject], 15, &[&source]),
                "weight": self.mostly(if count == 1 { &[0, 100, 30] } else { &[50, 30] }, 15, &[0, 70, 101]),
                "cluster": self.mostly(&[""], 5, &["east", "west"]),
            })
        });
        let destinations = destinations.collect();
        (source, destinations)
    }

    fn token(&mut self) -> String {
        match self.0.below(5) {
            0..=1 => self.mostly(&["b", "c"], 8, &["*", ">", "$", "$x", "b\tc", "{{}}", "b{{wildcard(9)}}"]).into(),
            2 => format!("${}", self.wildcard()),
            _ => self.call(),
        }
    }

    fn call(&mut self) -> String {
        let (wildcard, size) = (self.wildcard(), self.mostly(&["2", "3"], 6, &["0", "-1", "x", "", "4294967297"]));
        let sized = ["splitFromLeft", "SplitFromRight", "slicefromleft", "sliceFromRight"];
        let (name, mut arguments) = match self.0.below(10) {
            0..=1 => (self.mostly(&["wildcard", "Wildcard"], 8, &["WILDCARD", "wild"]), vec![wildcard]),
            2..=3 => ("partition", vec![size, wildcard]),
            4 => ("split", vec![wildcard, self.mostly(&["-"], 3, &["", ")", "\t"])]),
            5 => (self.mostly(&["partition", "random"], 8, &["Random"]), vec![size]),
            _ => (self.mostly(&sized, 5, &["left", "Right", "sPlitFromLeft"]), vec![wildcard, size]),
        };
        match self.0.below(14) {
            0 => drop(arguments.pop()),
            1 => arguments.push(self.wildcard()),
            _ => {}
        }
        let (open, close) =
            (self.mostly(&["{{"], 12, &["{{{", "{{\t", "{{x{{", "{"]), self.mostly(&["}}"], 12, &["\t}}", "}}}", "}"]));
        format!("{open}{name}({}){close}", arguments.join(self.mostly(&[","], 10, &[",\t", "\t,", ", ", ",\n"])))
    }

    fn wildcard(&mut self) -> &'static str {
        self.mostly(&["1"], 3, &["2", "2", "3", "0", "-1", "+1", "01", "x", "99999999999999999999"])
    }

    fn mostly<T: Copy>(&mut self, usual: &[T], one_in: usize, odd: &[T]) -> T {
        let choices = if self.0.below(one_in) == 0 { odd } else { usual };
        choices[self.0.below(choices.len())]
    }
}
