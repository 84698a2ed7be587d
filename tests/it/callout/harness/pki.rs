//! A certificate authority, and TLS endpoints with its certificates.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Site;
use crate::rig::*;

impl Site {
    /// The only server wants a certificate of every client, and so of claimward too.
    pub async fn start_with_tls(setup: Setup, authority: &Authority) -> Self {
        let mut site = Self::prepare(setup);
        site.folder.write("ca.pem", authority.pem());
        for (name, leaf) in [("server", authority.loopback()), ("ward", authority.leaf("claimward", vec![]))] {
            site.folder.write(&format!("{name}.crt"), leaf.certificate.pem());
            site.folder.write(&format!("{name}.key"), leaf.key.serialize_pem());
        }
        for (key, file) in [("tls_ca_file", "ca.pem"), ("tls_cert_file", "ward.crt"), ("tls_key_file", "ward.key")] {
            site.set(key, file);
        }
        let [ca, certificate, key] = ["ca.pem", "server.crt", "server.key"].map(|name| site.folder.path(name));
        let tls = json!({"ca_file": ca, "cert_file": certificate, "key_file": key, "verify": true, "timeout": 20});
        site.nats.extra_config = format!("tls: {tls:#}");
        site.up().await;
        site
    }
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

pub struct Leaf {
    pub certificate: Certificate,
    pub key: KeyPair,
}

impl Authority {
    pub fn generate() -> Self {
        let mut params = named("authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Its subject is `CN=name,O=Acme`.
    pub fn leaf(&self, name: &str, alternatives: Vec<SanType>) -> Leaf {
        let (mut params, key) = (named(name), KeyPair::generate().unwrap());
        params.subject_alt_names = alternatives;
        Leaf { certificate: params.signed_by(&key, &self.0).unwrap(), key }
    }

    pub fn leaf_until(&self, name: &str, end: i64) -> Leaf {
        let (mut params, key) = (named(name), KeyPair::generate().unwrap());
        params.not_after = time::OffsetDateTime::from_unix_timestamp(end).unwrap();
        Leaf { certificate: params.signed_by(&key, &self.0).unwrap(), key }
    }

    pub fn loopback(&self) -> Leaf {
        self.leaf("loopback", vec![SanType::IpAddress(Ipv4Addr::LOCALHOST.into())])
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        let leaf = self.loopback();
        let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        Arc::new(builder.with_single_cert(vec![leaf.certificate.der().clone()], leaf.private()).unwrap()).into()
    }

    pub fn connector(&self, leaf: &Leaf) -> TlsConnector {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        Arc::new(builder.with_client_auth_cert(vec![leaf.certificate.der().clone()], leaf.private()).unwrap()).into()
    }
}

impl Leaf {
    pub fn sha256(&self) -> String {
        data_encoding::HEXLOWER.encode(&<sha2::Sha256 as sha2::Digest>::digest(self.certificate.der()))
    }

    fn private(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.distinguished_name.push(DnType::OrganizationName, "Acme");
    params
}
