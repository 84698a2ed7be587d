//! A client certificate, with its names in the form in which logins have them.

use std::net::IpAddr;

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};
use x509_parser::{
    certificate::X509Certificate,
    extensions::GeneralName,
    objects::{oid_registry, oid2abbrev},
    pem::parse_x509_pem,
};

use crate::{
    claims::UnixTime,
    model::{Code, Failure},
};

pub struct Certificate {
    /// The subject first, then the alternative names.
    pub names: Vec<String>,
    pub sha256: String,
    pub expires_at: UnixTime,
}

impl Certificate {
    pub fn read(pem: &str) -> Option<Self> {
        let (_, pem) = parse_x509_pem(pem.as_bytes()).ok()?;
        let certificate = pem.parse_x509().ok()?;
        Some(Self {
            names: names(&certificate).unwrap_or_default(),
            sha256: HEXLOWER.encode(&Sha256::digest(&pem.contents)),
            expires_at: certificate.validity().not_after.timestamp(),
        })
    }
}

fn names(certificate: &X509Certificate) -> Option<Vec<String>> {
    let attributes = certificate.subject().iter_attributes().map(|attribute| {
        let kind = oid2abbrev(attribute.attr_type(), oid_registry())
            .map_or_else(|_| attribute.attr_type().to_id_string(), str::to_owned);
        Some((kind, attribute.as_str().ok()?.to_owned()))
    });
    // A subject with a part that cannot be read must not pass for one without that part.
    let subject = attributes.collect::<Option<Vec<_>>>().filter(|attributes| !attributes.is_empty()).map(subject);
    let alternatives =
        certificate.subject_alternative_name().ok()?.into_iter().flat_map(|extension| &extension.value.general_names);
    let alternatives = alternatives.filter_map(|name| match *name {
        GeneralName::DNSName(name) | GeneralName::RFC822Name(name) | GeneralName::URI(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    });
    Some(
        subject
            .into_iter()
            .chain(alternatives.filter(|name| !is_subject(name)).map(|name| alternative(&name)))
            .collect(),
    )
}

/// A name as a person wrote it. In a subject, order and the spaces around `,` and `=` make no difference.
pub fn canonical(text: &str) -> Result<String, Failure> {
    let text = text.trim();
    let malformed = || {
        Failure::new(
            Code::Malformed,
            "certificate must be a subject such as CN=app,O=Acme or an alternative name, of up to 1024 bytes",
        )
    };
    if !(1..=1024).contains(&text.len()) || text.contains(char::is_control) || text.starts_with("-----") {
        return Err(malformed());
    }
    if !is_subject(text) {
        return Ok(alternative(text));
    }
    let (mut parts, mut characters) = (vec![String::new()], text.chars());
    while let Some(character) = characters.next() {
        match character {
            ',' => parts.push(String::new()),
            '\\' => parts.last_mut().ok_or_else(malformed)?.push(characters.next().ok_or_else(malformed)?),
            _ => parts.last_mut().ok_or_else(malformed)?.push(character),
        }
    }
    let attribute =
        |part: &String| part.split_once('=').map(|(kind, value)| (kind.trim().to_owned(), value.trim().to_owned()));
    parts.iter().map(attribute).collect::<Option<_>>().map(subject).ok_or_else(malformed)
}

fn is_subject(text: &str) -> bool {
    text.split_once('=').is_some_and(|(kind, _)| kind.trim().chars().all(|c| c.is_ascii_alphanumeric() || c == '.'))
}

fn subject(attributes: Vec<(String, String)>) -> String {
    let written = |(kind, value): (String, String)| {
        let kind = match kind.to_uppercase().as_str() {
            "EMAILADDRESS" | "E" => "EMAIL".to_owned(),
            "0.9.2342.19200300.100.1.1" => "UID".to_owned(),
            "2.5.4.5" => "SERIALNUMBER".to_owned(),
            other => other.to_owned(),
        };
        // Escaped, so that a comma in a value cannot add an attribute.
        format!("{kind}={}", value.replace('\\', "\\\\").replace(',', "\\,"))
    };
    let mut attributes: Vec<String> = attributes.into_iter().map(written).collect();
    attributes.sort();
    attributes.join(",")
}

/// Case makes no difference in a host name, and may in an email address or URI.
fn alternative(name: &str) -> String {
    match name.parse::<IpAddr>() {
        Ok(address) => address.to_string(),
        Err(_) if name.contains(['@', ':']) => name.to_owned(),
        Err(_) => name.to_ascii_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    fn names_of(attributes: &[(DnType, &str)], alternatives: &[&str]) -> Vec<String> {
        let mut params =
            CertificateParams::new(alternatives.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.distinguished_name = DistinguishedName::new();
        attributes.iter().for_each(|(kind, value)| params.distinguished_name.push(kind.clone(), *value));
        Certificate::read(&params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem()).unwrap().names
    }

    #[test]
    fn a_certificate_has_the_names_that_people_write_for_it() {
        let found =
            names_of(&[(DnType::OrganizationName, "Acme, Inc"), (DnType::CommonName, "app")], &["App.Example", "::1"]);
        let written = [r"cn = app, O=Acme\, Inc", "app.EXAMPLE", "0::1"].map(|name| canonical(name).unwrap());
        assert_eq!(found, written);
    }

    #[test]
    fn no_value_or_alternative_name_passes_for_another_subject() {
        let victim = canonical("CN=app,O=Acme").unwrap();
        assert!(!names_of(&[(DnType::CommonName, "app,O=Acme")], &["CN=app,O=Acme"]).contains(&victim));
    }
}
