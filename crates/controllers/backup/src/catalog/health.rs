//! What a Backup's conditions say about whether it can be restored.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupStatus},
    keys::annotation,
};
use ashlar_kinds::AnyObject;
use ashlar_shared::conditions;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

/// The condition that is False after a restore has found a file of the backup damaged.
pub const INTACT: &str = "Intact";
/// The condition that holds the result of a verification.
pub const VERIFIED: &str = "Verified";

/// How likely a completed backup is to restore. Retention never replaces a backup by a less likely one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    Damaged,
    /// Verification has failed, possibly only for lack of resources.
    VerificationFailed,
    /// Verification was requested and has not ended.
    Unverified,
    Good,
}

impl Confidence {
    pub fn of(backup: &Backup) -> Self {
        if is_damaged(backup) {
            Self::Damaged
        } else if has_failed_verification(backup) {
            Self::VerificationFailed
        } else if is_unverified(backup) {
            Self::Unverified
        } else {
            Self::Good
        }
    }
}

pub fn is_damaged(backup: &Backup) -> bool {
    backup.status.as_ref().and_then(|status| damage_wait(backup, status)).is_some()
}

/// The wait that reports the backup's damage, if it has any.
pub fn damage_wait(backup: &Backup, status: &BackupStatus) -> Option<Wait> {
    let condition = conditions::find(&status.conditions, INTACT).filter(|condition| condition.status == "False")?;
    let remedy = "Make another backup. If the file is put back, a restore that succeeds clears this.";
    Some(backup.key().wait(Reason::BackupFailed, &condition.message).with_remedy(remedy))
}

pub fn is_verification_requested(backup: &Backup) -> bool {
    backup.flag(annotation::VERIFY)
}

pub fn has_failed_verification(backup: &Backup) -> bool {
    let conditions = backup.status.as_ref().map_or(&[][..], |status| &status.conditions);
    conditions::find(conditions, VERIFIED).is_some_and(|condition| condition.status == "False")
}

/// Whether verification was requested and has not succeeded.
pub fn is_unverified(backup: &Backup) -> bool {
    let is_verified = backup.status.as_ref().is_some_and(|status| conditions::holds(&status.conditions, VERIFIED));
    is_verification_requested(backup) && !is_verified
}

/// The conditions that mark a backup as bad. They are stored in its description.
pub fn failed_conditions(conditions: &[Condition]) -> Vec<Condition> {
    let is_failed =
        |condition: &&Condition| [VERIFIED, INTACT].contains(&&*condition.type_) && condition.status == "False";
    conditions.iter().filter(is_failed).cloned().collect()
}
