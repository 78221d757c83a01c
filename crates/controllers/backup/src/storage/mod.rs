//! How workers reach the store of a BackupRepo: directly, through its gateway, or on a volume.

pub mod access;
pub mod gateway;
mod tenants;
pub mod volumes;

pub use self::{access::Access, tenants::Tenants};
