//! A self-signed certificate for the API, which its clients trust directly.

use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd};

use crate::{claims::text::Secret, cli::Error, clock};

/// Long, because nothing renews the certificate, and once it expires nobody can call the API to revoke a user.
const YEARS: i32 = 10;
const SECONDS_PER_YEAR: i64 = 31_556_952;

/// The certificate and its key, as PEM.
pub(super) fn generate(names: Vec<String>) -> Result<(String, Secret), Error> {
    let year = 1970 + i32::try_from(clock::now() / SECONDS_PER_YEAR)?;
    let (mut params, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, "claimward");
    params.is_ca = IsCa::ExplicitNoCa;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // From the year before, for clients whose clocks are behind.
    (params.not_before, params.not_after) = (date_time_ymd(year - 1, 1, 1), date_time_ymd(year + YEARS, 12, 31));
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem().into()))
}
