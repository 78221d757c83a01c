//! The certificate authority by which the operator and the agents authenticate each other.

use jiff::{Timestamp, tz::TimeZone};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::digest;

const AUTHORITY_YEARS: i16 = 100;
/// How long a certificate from [`Authority::issue`] is valid, at least.
pub const CERTIFICATE_YEARS: i16 = 10;

/// What precedes the 32 bytes of an Ed25519 key in PKCS #8.
const ED25519_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Certificate {
    pub certificate: String,
    pub key: String,
}

/// Signs the certificates of the operator and the agents. Its key also keys the digests of passwords.
#[derive(Clone)]
pub struct Authority(Certificate);

impl From<Certificate> for Authority {
    fn from(stored: Certificate) -> Self {
        Self(stored)
    }
}

impl Authority {
    /// A new authority, whose key follows from `seed` alone.
    pub fn generate(seed: [u8; 32], now: Timestamp) -> Result<Self, rcgen::Error> {
        let mut parameters = parameters("Ashlar agents", now, AUTHORITY_YEARS);
        let key = key_pair(seed)?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self(Certificate { certificate: parameters.self_signed(&key)?.pem(), key: key.serialize_pem() }))
    }

    /// The authority's own certificate and key, to be stored.
    pub fn key_pair(&self) -> &Certificate {
        &self.0
    }

    /// The certificate that both ends trust, as PEM.
    pub fn certificate(&self) -> &str {
        &self.0.certificate
    }

    /// A certificate for the DNS name `identity`, valid for a server and for a client.
    pub fn issue(&self, identity: &str, seed: [u8; 32], now: Timestamp) -> Result<Certificate, rcgen::Error> {
        let issuer = Issuer::from_ca_cert_pem(&self.0.certificate, KeyPair::from_pem(&self.0.key)?)?;
        let mut parameters = parameters("Ashlar", now, CERTIFICATE_YEARS);
        let key = key_pair(seed)?;
        parameters.subject_alt_names = vec![rcgen::SanType::DnsName(identity.try_into()?)];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(Certificate { certificate: parameters.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }

    /// A digest that may be stored in public, because guesses at `secret` cannot be tested without the authority's key.
    pub fn fingerprint(&self, secret: &impl serde::Serialize) -> String {
        digest::digest(&(&self.0.key, secret))
    }

    /// A secret key for one purpose, which reveals nothing of the authority's own key.
    pub fn derive_key(&self, purpose: &impl serde::Serialize) -> String {
        hex::encode(digest::bytes(&("key", &self.0.key, purpose)))
    }
}

fn key_pair(seed: [u8; 32]) -> Result<KeyPair, rcgen::Error> {
    KeyPair::try_from([&ED25519_PREFIX[..], &seed].concat())
}

/// Valid from the start of last year, so that no clock is too far behind.
fn parameters(name: &str, now: Timestamp, years: i16) -> CertificateParams {
    let year = now.to_zoned(TimeZone::UTC).year();
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = rcgen::date_time_ymd((year - 1).into(), 1, 1);
    parameters.not_after = rcgen::date_time_ymd((year + years).into(), 12, 31);
    parameters
}
