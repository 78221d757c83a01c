//! The errors that callers tell apart, and how an error is worded for a user.

use std::io;

use http::StatusCode;

/// The gateway's status when the store has failed. The gateway has retried already, so a worker does not retry.
pub const STORE_FAILED: StatusCode = StatusCode::FAILED_DEPENDENCY;

/// The context of a read error whose cause is the file itself: it is missing, or differs from what was written.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}")]
pub struct Damaged {
    pub path: String,
}

/// What is wrong with a file. A failure of the store and a wrong passphrase are not damage.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Damage {
    #[error("the repository has no such file")]
    MissingFile,
    #[error("it is damaged: piece {0} is missing")]
    MissingPiece(usize),
    #[error("its header is damaged")]
    EncryptionHeader,
    #[error("it is damaged or cut short after byte {start}")]
    EncryptedChunk { start: u64 },
    #[error("it is damaged, or not compressed with zstd: {0}")]
    Compression(String),
}

impl Damage {
    pub fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        Self::new(io::ErrorKind::InvalidData, damage)
    }
}

/// Formats an error with its causes. Each cause appears once, although the store's errors repeat theirs.
pub fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    // The response to a HEAD request has no body that could explain the failure. The store's client shows its status
    // only as text.
    if text.trim_end_matches([':', ' ']).ends_with(&STORE_FAILED.to_string()) {
        text += "the store does not answer the BackupRepo's gateway, or refuses it; its log has the cause";
    }
    text
}
