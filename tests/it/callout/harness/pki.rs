//! A certificate authority, and TLS endpoints with its certificates.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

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
