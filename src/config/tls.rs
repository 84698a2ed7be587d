//! Certificates and keys, for the API listener and for the connection to NATS.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{
    ConfigError, file,
    inputs::{Input, Inputs},
};

/// How to speak TLS to a cluster. Without settings, TLS is used if a server asks for it, with the system's roots.
#[derive(Debug, Clone, Default)]
pub struct NatsTls {
    pub client: Option<ClientConfig>,
    pub server_name: Option<String>,
    /// The public parts of `client`, which cannot be compared itself.
    certificates: Vec<CertificateDer<'static>>,
    /// Shared by the cluster's connections, so that only the first has to try both orders of handshake and INFO.
    handshake_first: Arc<AtomicBool>,
}

impl NatsTls {
    pub fn is_configured(&self) -> bool {
        self.client.is_some() || self.server_name.is_some()
    }

    /// Whether the latest connection had its TLS handshake before the server's INFO.
    pub fn was_handshake_first(&self) -> bool {
        self.handshake_first.load(Ordering::Relaxed)
    }

    pub fn note_handshake_first(&self, handshake_first: bool) {
        self.handshake_first.store(handshake_first, Ordering::Relaxed);
    }
}

impl PartialEq for NatsTls {
    fn eq(&self, other: &Self) -> bool {
        self.server_name == other.server_name && self.certificates == other.certificates
    }
}

pub fn server(settings: &file::Api, inputs: &mut Inputs) -> Result<Option<Arc<ServerConfig>>, ConfigError> {
    let Some((chain, key)) = identity("api", &settings.tls_cert_file, &settings.tls_key_file, inputs)? else {
        return Ok(None);
    };
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok(Some(Arc::new(config.map_err(|error| unusable("api", error))?)))
}

pub fn client(at: &str, settings: &file::Cluster, inputs: &mut Inputs) -> Result<NatsTls, ConfigError> {
    let identity = identity(at, &settings.tls_cert_file, &settings.tls_key_file, inputs)?;
    let ca_key = format!("{at}.tls_ca_file");
    let mut tls = NatsTls { server_name: settings.tls_server_name.clone(), ..NatsTls::default() };
    let mut roots = RootCertStore::empty();
    if let Some(input) = &settings.tls_ca_file {
        tls.certificates = inputs.parse(&ca_key, input, certificates)?;
        tls.certificates
            .iter()
            .try_for_each(|root| roots.add(root.clone()))
            .map_err(|error| ConfigError::new(&ca_key, error))?;
    } else if identity.is_some() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else {
        return Ok(tls);
    }
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| ConfigError::new(at, error))?.with_root_certificates(roots);
    tls.client = Some(match identity {
        Some((chain, key)) => {
            tls.certificates.extend(chain.clone());
            builder.with_client_auth_cert(chain, key).map_err(|error| unusable(at, error))?
        }
        None => builder.with_no_client_auth(),
    });
    Ok(tls)
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn identity(
    at: &str,
    cert: &Option<Input>,
    key: &Option<Input>,
    inputs: &mut Inputs,
) -> Result<Option<Identity>, ConfigError> {
    // The PEM parser's errors can quote the file.
    let private_key = |text: &str| {
        PrivateKeyDer::from_pem_slice(lines(text).as_bytes()).map_err(|_| "holds no unencrypted PEM private key")
    };
    match (cert, key) {
        (None, None) => Ok(None),
        (Some(cert), Some(key)) => Ok(Some((
            inputs.parse(&format!("{at}.tls_cert_file"), cert, certificates)?,
            inputs.parse(&format!("{at}.tls_key_file"), key, private_key)?,
        ))),
        _ => Err(ConfigError::new(at, "tls_cert_file and tls_key_file go together")),
    }
}

fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(lines(text).as_bytes()).collect();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or("holds no whole PEM certificate")
}

/// PEM that was pasted from YAML comes indented.
fn lines(text: &str) -> crate::claims::text::Secret {
    text.lines().map(str::trim).collect::<Vec<_>>().join("\n").into()
}

fn unusable(at: &str, error: rustls::Error) -> ConfigError {
    ConfigError::new(at, format!("tls_cert_file and tls_key_file do not work together: {error}"))
}
