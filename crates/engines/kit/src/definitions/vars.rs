//! A definition's vars, which its templates and its driver read.

use ashlar_api::{
    ClusterVar, ComponentVar, CredentialVar, HostNetworkVar, Need, Referent, ResourceVar, ServiceRefVar, ServiceVar,
    TlsVar, Var, VarSource,
};

/// The pods wait until the value exists.
pub const REQUIRED: Option<Need> = Some(Need::Required);
/// The var is left out if the value does not exist.
pub const OPTIONAL: Option<Need> = Some(Need::Optional);

/// One of the references that a var can take its value from.
pub trait Reference {
    fn into_source(self) -> VarSource;
}

macro_rules! references {
    ($($reference:ty => $field:ident,)*) => {$(
        impl Reference for $reference {
            fn into_source(self) -> VarSource {
                VarSource { $field: Some(self), ..Default::default() }
            }
        }
    )*};
}

references! {
    ClusterVar => cluster_var_ref,
    ComponentVar => component_var_ref,
    CredentialVar => credential_var_ref,
    HostNetworkVar => host_network_var_ref,
    ResourceVar => resource_var_ref,
    ServiceRefVar => service_ref_var_ref,
    ServiceVar => service_var_ref,
    TlsVar => tls_var_ref,
}

pub fn var(name: &str, reference: impl Reference) -> Var {
    Var { name: name.into(), value_from: Some(reference.into_source()), ..Default::default() }
}

/// The Component's own account, Service or serviceRef of this name.
pub fn named(name: &str) -> Referent {
    Referent { name: name.into(), ..Default::default() }
}

pub fn username_var(name: &str, account: &str) -> Var {
    var(name, CredentialVar { referent: named(account), username: REQUIRED, ..Default::default() })
}

pub fn password_var(name: &str, account: &str) -> Var {
    var(name, CredentialVar { referent: named(account), password: REQUIRED, ..Default::default() })
}

/// The memory limit in bytes, or 0 without one.
pub fn memory_limit_var(name: &str) -> Var {
    var(name, ResourceVar { memory_limit: REQUIRED, ..Default::default() })
}
