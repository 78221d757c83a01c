//! Certificates that the user provides. One that could not serve never replaces one that does.

use ashlar_api::{IssuerSecret, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Certificate, Context, digest::digest};
use jiff::Timestamp;
use rustls::{
    CertificateError, Error, InconsistentKeys, RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use super::Bundle;
use crate::accounts;

/// Reads the user's Secret. Fails unless the certificate is valid now, fits its key and is signed by an authority.
pub fn read(ctx: &mut Context, reader: &str, source: &IssuerSecret) -> Result<Bundle, Wait> {
    let secret = accounts::borrow(ctx, reader, &source.namespace, &source.name)?;
    let invalid = |fault: String| secret.key().invalid(fault).with_remedy("Correct the Secret.");
    // Not every engine accepts the byte order mark and the line ends of an editor on Windows.
    let text =
        |key| accounts::require_text(secret, key).map(|pem| pem.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    let authorities = text(&source.ca)?;
    let certificate = text(&source.cert)?;
    let key = text(&source.key)?;
    let certificates = |name: &str, text: &str| {
        let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
        let end = end_of_certificates(text.as_bytes());
        found.zip(end).ok_or_else(|| invalid(format!("its key {name} holds no certificate in PEM")))
    };
    certificates(&source.ca, &authorities)?;
    let (chain, end) = certificates(&source.cert, &certificate)?;
    let private = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
        invalid(format!("its key {} holds no private key in PEM, or one with a passphrase", source.key))
    })?;
    let paired = CertifiedKey::from_der(chain, private, &cryptography());
    // The engine may know kinds of key that ring does not.
    if matches!(paired, Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch))) {
        return Err(invalid(format!("{} is not the key of {}", source.key, source.cert)));
    }
    if ctx.has_elapsed(end, 0) {
        return Err(invalid(format!("its certificate expired at {end}")).with_remedy("Renew it."));
    }
    if let Some(start) = start_of(&certificate).filter(|start| !ctx.has_elapsed(*start, 0)) {
        return Err(invalid(format!("its certificate is not valid before {start}")));
    }
    if !is_signed(&certificate, &authorities) {
        return Err(invalid(format!("{} is not signed by {}, or lacks an intermediate", source.cert, source.ca)));
    }
    let fingerprint = digest(&(&authorities, &certificate));
    Ok(Bundle { authorities, leaf: Certificate { certificate, key }, fingerprint, annotations: Default::default() })
}

/// When the first certificate of a PEM file expires.
pub fn end_of_certificates(file: &[u8]) -> Option<Timestamp> {
    let first = CertificateDer::from_pem_slice(file).ok()?;
    Timestamp::from_second(x509_parser::parse_x509_certificate(&first).ok()?.1.validity().not_after.timestamp()).ok()
}

fn start_of(chain: &str) -> Option<Timestamp> {
    let leaf = CertificateDer::from_pem_slice(chain.as_bytes()).ok()?;
    Timestamp::from_second(x509_parser::parse_x509_certificate(&leaf).ok()?.1.validity().not_before.timestamp()).ok()
}

/// False only if the chain surely leads to none of the authorities. An engine may be less strict about the rest.
pub fn is_signed(chain: &str, authorities: &str) -> bool {
    let read = |text: &str| Vec::from_iter(CertificateDer::pem_slice_iter(text.as_bytes()).flatten());
    let certificates = read(chain);
    let anchors = read(authorities);
    let mut roots = RootCertStore::empty();
    let Some((leaf, rest)) = certificates.split_first().filter(|(leaf, _)| !anchors.contains(leaf)) else {
        return true;
    };
    roots.add_parsable_certificates(anchors);
    let time = UnixTime::since_unix_epoch(start_of(chain).unwrap_or_default().as_duration().unsigned_abs());
    let algorithms = cryptography().signature_verification_algorithms.all;
    let verdict = ParsedCertificate::try_from(leaf)
        .and_then(|leaf| verify_server_cert_signed_by_trust_anchor(&leaf, &roots, rest, time, algorithms));
    !matches!(verdict, Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)))
}

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
