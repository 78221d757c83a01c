//! The functions that KubeBlocks gives templates for reading pods and volume claims.

use gotmpl::Value::{self, Int, Nil};

use super::{Args, Function, FunctionError, Result, at_least, exactly};
use crate::quantity::thousandths;
use crate::value::{map, show};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "getContainerByName" => exactly(2, |a| Ok(named(a.any(0), &["name"], a.text(1)?).clone())),
        "getContainerCPU" => exactly(1, |a| resource(a, "limits", "cpu").map(Int)),
        "getContainerMemory" => exactly(1, |a| resource(a, "limits", "memory").map(Int)),
        "getContainerRequestMemory" => exactly(1, |a| resource(a, "requests", "memory").map(Int)),
        "getVolumePathByName" => exactly(2, |a| Ok(text(at(container_item(a, "volumeMounts")?, &["mountPath"])))),
        "getPortByName" => exactly(2, |a| container_item(a, "ports").cloned()),
        "getEnvByName" => exactly(2, env),
        // KubeBlocks also returns an empty string.
        "getArgByName" => exactly(2, |_| Ok("".into())),
        "getPVCByName" => exactly(2, |a| {
            let Value::Map(volume) = named(a.any(0), &["name"], a.text(1)?) else { return Ok(Nil) };
            Ok(map(volume.iter().filter(|(key, _)| &***key != "name").map(|(key, item)| (key, item.clone()))))
        }),
        "getPVCSize" => exactly(1, |a| claim_size(a.any(0))),
        "getComponentPVCSizeByName" => exactly(2, |a| {
            claim_size(named(at(a.any(0), &["volumeClaimTemplates"]), &["metadata", "name"], a.text(1)?))
        }),
        "callBufferSizeByResource" => at_least(1, buffer_pool),
        _ => return None,
    })
}

fn at<'a>(value: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(value, |value, key| match value {
        Value::Map(entries) => entries.get(*key).unwrap_or(&Nil),
        _ => &Nil,
    })
}

/// The item of a list that has `name` at `path`, or nil.
fn named<'a>(list: &'a Value, path: &[&str], name: &str) -> &'a Value {
    let Value::List(items) = list else { return &Nil };
    items.iter().find(|item| at(item, path).as_str() == Some(name)).unwrap_or(&Nil)
}

/// Returns the item of a container's `list` by name. The call's arguments are the container and the name.
fn container_item<'a>(args: Args<'a>, list: &str) -> Result<&'a Value> {
    Ok(named(at(args.any(0), &[list]), &["name"], args.text(1)?))
}

fn text(value: &Value) -> Value {
    value.as_str().unwrap_or_default().into()
}

/// Converts a quantity to whole units, rounded up. Returns `None` for nil.
fn amount(quantity: &Value) -> Result<Option<i64>> {
    if *quantity == Nil {
        return Ok(None);
    }
    let whole = thousandths(&show(quantity)).and_then(|amount| amount.div_ceil(1000).try_into().ok());
    whole.map(Some).ok_or_else(|| FunctionError::NotQuantity(show(quantity)))
}

fn resource(args: Args, bound: &str, name: &str) -> Result<i64> {
    Ok(amount(at(args.any(0), &["resources", bound, name]))?.unwrap_or(0))
}

fn claim_size(claim: &Value) -> Result {
    Ok(Int(amount(at(claim, &["spec", "resources", "requests", "storage"]))?.unwrap_or(-1)))
}

fn env(args: Args) -> Result {
    let variable = container_item(args, "env")?;
    if *at(variable, &["valueFrom"]) != Nil {
        return Err(FunctionError::EnvNotLiteral(args.text(1)?.to_owned()));
    }
    Ok(text(at(variable, &["value"])))
}

/// A size for InnoDB's buffer pool. The figures are those that add-ons get from KubeBlocks.
fn buffer_pool(args: Args) -> Result {
    const GIB: i128 = 1 << 30;
    if !at(args.any(0), &["resources", "limits"]).is_truthy() {
        return Ok("".into());
    }
    let shared = args.0.len() > 1 && args.bool(1)?;
    let cores = i128::from(resource(args, "limits", "cpu")?);
    let bytes = i128::from(resource(args, "limits", "memory")?);
    let mebibytes = match (cores, bytes) {
        (0, _) | (_, ..GIB) => 128,
        (1, _) | (_, GIB) => 256 << u8::from(shared),
        _ => {
            let all = bytes >> 20;
            let reserved = if shared { 0 } else { 285 + all / 64 + (all / 2).min(2048) + (all / 64).max(cores * 64) };
            let pool = (all - reserved) * 3 / 4;
            // Many cores with little memory would leave nothing.
            (pool - pool % if pool > 1024 { 1024 } else { 128 }).max(128)
        }
    };
    Ok(format!("{mebibytes}M").into())
}
