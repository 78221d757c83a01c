//! Issues certificates. Keys are P-256, which every client takes, and follow from the reconcile's entropy alone.

use ashlar_runtime::{Certificate, digest};
use jiff::{SignedDuration, Timestamp};
use p256::{
    ecdsa::{DerSignature, SigningKey, signature::Signer},
    pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding},
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, Error, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose,
    PublicKeyData,
};

const AUTHORITY_LIFETIME: SignedDuration = SignedDuration::from_hours(100 * 365 * 24);
/// A certificate is valid from this long ago, for the sake of clocks that are behind.
const BACKDATING: SignedDuration = SignedDuration::from_hours(24);

struct Key {
    secret: SigningKey,
    public: Vec<u8>,
}

impl Key {
    fn new(secret: SigningKey) -> Self {
        Self { public: secret.verifying_key().to_encoded_point(false).as_bytes().into(), secret }
    }

    /// Fails for one seed in four billion, which is too large. The next reconcile has another.
    fn from_seed(seed: [u8; 32]) -> Result<Self, Error> {
        SigningKey::from_slice(&seed).map(Self::new).map_err(|_| Error::KeyGenerationUnavailable)
    }

    fn certified(&self, certificate: rcgen::Certificate) -> Result<Certificate, Error> {
        let key = self.secret.to_pkcs8_pem(LineEnding::LF).map_err(|_| Error::CouldNotParseKeyPair)?;
        Ok(Certificate { certificate: certificate.pem(), key: key.to_string() })
    }
}

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: DerSignature = self.secret.try_sign(message).map_err(|_| Error::RemoteKeyError)?;
        Ok(signature.as_bytes().into())
    }
}

pub fn authority(seed: [u8; 32], now: Timestamp) -> Result<Certificate, Error> {
    let key = Key::from_seed(seed)?;
    // Clients that trust several of these tell them apart by name.
    let name = format!("Ashlar CA {}", digest::digest(&key.public));
    let mut parameters = parameters(&name, Vec::new(), now, AUTHORITY_LIFETIME)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    key.certified(parameters.self_signed(&key)?)
}

/// A certificate for a client, and for a server that has these DNS names and IP addresses, if there are any.
pub fn leaf(
    authority: &Certificate,
    subject: &str,
    names: Vec<String>,
    seed: [u8; 32],
    now: Timestamp,
    lifetime: SignedDuration,
) -> Result<Certificate, Error> {
    let signer = SigningKey::from_pkcs8_pem(&authority.key).map_err(|_| Error::CouldNotParseKeyPair)?;
    let issuer = Issuer::from_ca_cert_pem(&authority.certificate, Key::new(signer))?;
    let key = Key::from_seed(seed)?;
    // Replicas check only who has signed their primary's certificate, so a client's must not be fit for a server.
    let as_server = (!names.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth);
    let mut parameters = parameters(subject, names, now, lifetime)?;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = as_server.into_iter().chain([ExtendedKeyUsagePurpose::ClientAuth]).collect();
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.use_authority_key_identifier_extension = true;
    key.certified(parameters.signed_by(&key, &issuer)?)
}

fn parameters(
    name: &str,
    names: Vec<String>,
    now: Timestamp,
    lifetime: SignedDuration,
) -> Result<CertificateParams, Error> {
    let time = |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + time.as_duration().unsigned_abs();
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = time(now - BACKDATING);
    parameters.not_after = time(now + lifetime);
    Ok(parameters)
}
