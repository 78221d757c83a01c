//! Who may connect to a Component, and which Component a pooler passes its clients to.

use std::net::IpAddr;

use ashlar_api::{ClientAccess, ClientFeature, Component, LoginMethod, Reason, Wait, keys::label};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, versions::Pattern};
use ipnet::IpNet;

use super::{ResolvedComponent, tls};

/// The most lines of `pg_hba.conf` that the rules may come to. The server reads them for each connection.
const MAX_LINES: usize = 1000;
const MAX_NAMES: usize = 64;
const MAX_NAME_BYTES: usize = 63;

/// The Component's access with its defaults filled in. None if the engine's own defaults apply.
pub fn effective(resolved: &ResolvedComponent) -> Option<ClientAccess> {
    let mut access = resolved.settings.access.clone().unwrap_or_default();
    let by_default = resolved.defined.clients.as_ref().is_some_and(|clients| clients.requires_tls);
    access.require_tls = access.require_tls.unwrap_or(by_default && tls::is_wanted(resolved.object)).then_some(true);
    for address in access.rules.iter_mut().flat_map(|rule| &mut rule.addresses) {
        *address = network(address).unwrap_or_default();
    }
    (access != ClientAccess::default()).then_some(access)
}

/// An address or a network, in CIDR notation.
fn network(text: &str) -> Option<String> {
    let (address, bits) =
        text.trim().split_once('/').map_or((text.trim(), None), |(address, bits)| (address, Some(bits)));
    let address: IpAddr = address.parse().ok()?;
    let most = if address.is_ipv4() { 32 } else { 128 };
    let bits = bits.map_or(Some(most), |bits| bits.parse::<u8>().ok())?;
    // PostgreSQL ignores the bits of the host. PgBouncer would ignore the whole rule.
    Some(IpNet::new(address, bits).ok()?.trunc().to_string())
}

pub fn check(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let Some(access) = &resolved.settings.access else { return Ok(()) };
    let has = |feature| resolved.defined.clients.as_ref().is_some_and(|clients| clients.has(feature));
    let unsupported = |field: &str| {
        let wait = resolved.invalid(format!("{} has no {field}", resolved.definition.name()));
        Err(wait.with_remedy("Remove the field. A pooler follows the access of its database.").at(field))
    };
    if access.require_tls.is_some() && !has(ClientFeature::RequiredTls) {
        return unsupported("access.requireTLS");
    }
    if !access.rules.is_empty() && !has(ClientFeature::AccessRules) {
        return unsupported("access.rules");
    }
    let uses_certificates = access.rules.iter().any(|rule| rule.method == Some(LoginMethod::Certificate));
    if (access.require_tls == Some(true) || uses_certificates) && !tls::is_wanted(resolved.object) {
        return Err(resolved
            .invalid("its access needs TLS, which is off")
            .with_remedy("Set `tls: true`.")
            .at("access"));
    }
    if access.rules.iter().map(|rule| rule.addresses.len().max(1)).sum::<usize>() > MAX_LINES {
        return Err(resolved.invalid(format!("its rules have more than {MAX_LINES} addresses")).at("access.rules"));
    }
    for (index, rule) in access.rules.iter().enumerate() {
        let invalid =
            |field, message: String| Err(resolved.invalid(message).at(format!("access.rules[{index}].{field}")));
        if let Some(address) = rule.addresses.iter().find(|address| network(address).is_none()) {
            return invalid("addresses", format!("{address:?} is no address such as 10.1.2.3 or 10.0.0.0/8"));
        }
        for (field, names) in [("databases", &rule.databases), ("users", &rule.users)] {
            if names.len() > MAX_NAMES {
                return invalid(field, format!("a rule has more than {MAX_NAMES} {field}"));
            }
            // In pg_hba.conf `all` is a keyword, and a name that starts with a slash is a regular expression.
            let is_faulty = |name: &&String| {
                !(1..=MAX_NAME_BYTES).contains(&name.len())
                    || name.contains(char::is_control)
                    || name.starts_with('/')
                    || ["all", "*"].contains(&name.as_str())
            };
            if let Some(name) = names.iter().find(is_faulty) {
                return invalid(field, format!("a rule cannot name {name:?}; leave {field} out to match all"));
            }
        }
    }
    Ok(())
}

/// For a pooler, the name of its database's Component. Empty for any other Component.
pub fn pooler_of(ctx: &Context, resolved: &ResolvedComponent) -> Result<String, Wait> {
    let pattern = &resolved.defined.pooler_of;
    if pattern.is_empty() {
        return Ok(String::new());
    }
    let mut siblings =
        ctx.list_specs::<Component>(index::cluster(resolved.namespace(), resolved.object.label(label::INSTANCE)));
    siblings
        .retain(|sibling| Pattern::new(pattern).matches(&sibling.spec.comp_def) && sibling.name() != resolved.name());
    match siblings[..] {
        [only] => Ok(only.name().into()),
        _ => {
            let message =
                format!("a pooler needs one component that matches {pattern}, and there are {}", siblings.len());
            Err(resolved.object.key().wait(Reason::MissingValue, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::network;

    #[test]
    fn an_address_becomes_a_network_and_nothing_else_does() {
        let networks = ["10.1.2.3", " 10.9.8.7/8 ", "::1", "fd00::/8"].map(|text| network(text).unwrap());
        assert_eq!(networks, ["10.1.2.3/32", "10.0.0.0/8", "::1/128", "fd00::/8"]);
        for text in ["", "all", "10.0.0.0/33", "10.0.0/8", "10.0.0.0/8 trust", "db.example"] {
            assert_eq!(network(text), None, "{text}");
        }
    }
}
