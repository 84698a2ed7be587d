//! The files that an issuer may name, and the hosts to which each token among them may be sent.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use url::{Origin, Url};

use super::{ConfigError, file};
use crate::{
    claims::text::quote,
    model::{Code, Failure, Provider, key_url},
};

const POD_CA: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const API_SERVER_NAMES: [&str; 3] =
    ["kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];

/// Without these limits, an API token could have any secret sent anywhere.
#[derive(Debug, Clone, Default)]
pub struct IssuerFiles {
    roots: Vec<PathBuf>,
    tokens: BTreeMap<PathBuf, Vec<Origin>>,
}

impl IssuerFiles {
    pub(super) fn read(
        settings: &file::Settings,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let not_absolute = |key| Err(ConfigError::new(key, "each path must be absolute, as the API names it"));
        let roots = settings.issuer_files.clone().unwrap_or_else(|| vec![POD_CA.into()]);
        if !roots.iter().all(|path| path.is_absolute()) {
            return not_absolute("issuer_files");
        }
        let mut tokens = BTreeMap::from([(POD_TOKEN.into(), api_server(variable))]);
        for (path, hosts) in settings.issuer_tokens.iter().flatten() {
            if !path.is_absolute() {
                return not_absolute("issuer_tokens");
            }
            let origins: Option<_> = hosts.iter().map(|host| origin(host)).collect();
            let problem = "write each host like https://idp.example:8443, without a path or a wildcard";
            let at = || format!("issuer_tokens.{}", quote(&path.to_string_lossy()));
            tokens.insert(path.clone(), origins.ok_or_else(|| ConfigError::new(at(), problem))?);
        }
        Ok(Self { roots, tokens })
    }

    /// Refuses a file that is not offered, and a token that is not meant for the provider's host.
    pub fn check(&self, provider: &Provider) -> Result<(), Failure> {
        let (url, shown) = (provider.first_url()?, |path: &Path| quote(&path.to_string_lossy()));
        let problem = match (&provider.ca_file, &provider.bearer_token_file) {
            (Some(path), _) if !self.roots.contains(path) => {
                format!("{} is not among the configuration's issuer_files", shown(path))
            }
            (_, Some(path)) if !self.may_send(path, &url) => format!(
                "the configuration's issuer_tokens does not pair {} with {}",
                shown(path),
                quote(&url.origin().ascii_serialization())
            ),
            _ => return Ok(()),
        };
        Err(Failure::new(Code::Forbidden, problem))
    }

    pub fn may_send(&self, token: &Path, to: &Url) -> bool {
        self.tokens.get(token).is_some_and(|origins| origins.contains(&to.origin()))
    }
}

/// The cluster's own API server: by its Service's names, and by the address that the kubelet gives each container.
fn api_server(variable: &dyn Fn(&str) -> Option<String>) -> Vec<Origin> {
    let address = || {
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?.parse().ok()?);
        Some(host.parse::<IpAddr>().map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string()))
    };
    let hosts = API_SERVER_NAMES.map(String::from).into_iter().chain(address());
    hosts.filter_map(|host| origin(&format!("https://{host}"))).collect()
}

fn origin(text: &str) -> Option<Origin> {
    let url = key_url(text).filter(|url| url.path() == "/" && url.query().is_none() && !text.contains(['*', '#']))?;
    Some(url.origin())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str, host: &str) -> Result<IssuerFiles, ConfigError> {
        let variable = |name: &str| Some(if name.ends_with("HOST") { host } else { "6443" }.to_owned());
        IssuerFiles::read(&toml::from_str(toml).unwrap(), &variable)
    }

    fn sends(files: &IssuerFiles, token: &str, url: &str) -> bool {
        files.may_send(token.as_ref(), &url.parse().unwrap())
    }

    #[test]
    fn by_default_the_pods_token_goes_only_to_its_api_server() {
        let files = read("", "192.0.2.1").unwrap();
        for (url, expected) in [
            ("https://kubernetes.default.svc.cluster.local/openid/v1/jwks", true),
            ("https://Kubernetes.default.svc:443/openid/v1/jwks", true),
            ("https://192.0.2.1:6443/openid/v1/jwks", true),
            ("https://192.0.2.1/", false),
            ("https://kubernetes.default.svc:8443/", false),
            ("http://kubernetes.default.svc/", false),
            ("https://kubernetes.default.svc.idp.example/", false),
            ("https://kubernetes.default.svc@idp.example/", false),
            ("https://idp.example/kubernetes.default.svc", false),
            ("http://127.0.0.1/", false),
        ] {
            assert_eq!(sends(&files, POD_TOKEN, url), expected, "{url}");
            assert!(!sends(&files, POD_CA, url), "{url}");
        }
        assert!(sends(&read("", "2001:db8::1").unwrap(), POD_TOKEN, "https://[2001:db8::1]:6443/"));
    }

    #[test]
    fn configured_pairs_do_not_mix_and_replace_the_default_only_by_naming_its_token() {
        let pairs = "[issuer_tokens]\n'/a' = ['https://a.example']\n'/b' = ['https://b.example:8443/']";
        let files = read(pairs, "").unwrap();
        assert!(sends(&files, "/a", "https://a.example/keys") && sends(&files, "/b", "https://b.example:8443/keys"));
        assert!(!sends(&files, "/a", "https://b.example:8443/keys"));
        assert!(sends(&files, POD_TOKEN, "https://kubernetes.default.svc/"));
        let without = read(&format!("{pairs}\n'{POD_TOKEN}' = []"), "").unwrap();
        assert!(!sends(&without, POD_TOKEN, "https://kubernetes.default.svc/"));

        for host in ["a.example", "http://a.example", "https://a.example/keys", "https://*.example"] {
            let error = read(&pairs.replace("https://a.example", host), "").unwrap_err().to_string();
            assert!(error.starts_with("issuer_tokens.\"/a\": write each host like"), "{error}");
        }
        assert!(read(&pairs.replace("'/a'", "'a'"), "").unwrap_err().to_string().contains("absolute"));
    }
}
