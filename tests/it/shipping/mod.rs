//! What is shipped beside the binary: the manifests, the alert rules and the manual. And `init` and `dev` with replicas.

mod harness;

mod examples;
mod helm;
mod kubernetes;
mod manual;
mod monitoring;
mod pages;
mod replicas;
mod runbooks;
mod systemd;
