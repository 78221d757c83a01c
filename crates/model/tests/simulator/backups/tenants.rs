//! No namespace reaches another's backups.

use ashlar_api::keys::annotation;
use ashlar_model::{OPERATOR_NAMESPACE, is_ready};
use ashlar_protocol::{
    backup::{SETTINGS_FILE, env},
    gateway::{Grant, KEY_FILE},
};

use super::*;

/// The store's address, which only the store's own settings contain.
const STORE: &str = "http://store";

fn within(namespace: &str, mut object: Value) -> Value {
    object["metadata"]["namespace"] = namespace.into();
    object
}

fn today(namespace: &str) -> Key {
    Key::new(Kind::Backup, namespace, "today")
}

/// The namespaces a and b, each with a Cluster and its backup.
fn two_tenants() -> Result<World> {
    let mut world = new_world()?;
    for namespace in ["a", "b"] {
        world.apply(&within(namespace, cluster(Value::Null)))?;
        world.apply(&within(namespace, backup("today")))?;
    }
    world.settle()?;
    Ok(world)
}

fn status(world: &World, key: &Key) -> Value {
    world.server.get(key).unwrap()["status"].clone()
}

fn gateways(world: &World) -> Vec<Key> {
    let all = world.server.list(Kind::Pod).filter(|(key, pod)| key.namespace == OPERATOR_NAMESPACE && is_ready(pod));
    all.map(|(key, _)| key.clone()).collect()
}

/// What the workers that are made from here on may reach, by their namespace. None is the whole store.
fn grants(world: &mut World) -> Result<BTreeMap<String, Option<Grant>>> {
    let made = secrets_made(world)?;
    let key = world.server.list(Kind::Secret).find_map(|(_, secret)| files(secret).remove(KEY_FILE)).unwrap();
    let grant = |(namespace, mut files): (String, BTreeMap<String, String>)| {
        let settings = files.remove(SETTINGS_FILE).filter(|_| namespace != OPERATOR_NAMESPACE)?;
        let token = settings.lines().find_map(|line| line.strip_prefix("access_key_id = "));
        let grant = token.and_then(|token| Grant::verify(token, key.as_bytes()));
        assert!(grant.is_some() != settings.contains(STORE) && !files.contains_key(KEY_FILE), "{settings}");
        Some((namespace, grant))
    };
    Ok(made.into_iter().filter_map(grant).collect())
}

fn back_up_again(world: &mut World, name: &str) -> Result<Vec<String>> {
    ["a", "b"].into_iter().try_for_each(|namespace| world.apply(&within(namespace, backup(name))).map(drop))?;
    let reach = |grant: Option<Grant>| grant.map_or("all".into(), |grant| grant.owned.join(" "));
    let reach = grants(world)?.into_values().map(reach).collect();
    assert!(world.server.list(Kind::Backup).all(|(_, backup)| backup["status"]["phase"] == "Completed"));
    Ok(reach)
}

fn copy_in_b(source: &str, variables: Value) -> Value {
    let mut copy = within("b", cluster(Value::Null));
    copy["metadata"]["name"] = "copy".into();
    copy["spec"]["restore"] = json!({
        "source": {"apiGroup": "", "kind": "Backup", "namespace": source, "name": "today"},
        "parameters": {"dataprotection.kubeblocks.io/restore-env": variables.to_string()},
    });
    copy
}

#[test]
fn a_namespace_gets_keys_to_its_own_folder_unless_the_repository_names_it() -> Result<()> {
    let mut world = two_tenants()?;
    assert_eq!(back_up_again(&mut world, "second")?, ["/a", "/b"]);
    world.server.edit(&repo(), |it| it["spec"]["directAccessNamespaces"] = json!(["b"]));
    world.server.edit(&repo(), |it| it["spec"]["pathPrefix"] = "new".into());
    world.settle()?;
    assert_eq!(back_up_again(&mut world, "third")?, ["/a /new/a", "all"]);
    assert_eq!(gateways(&world).len(), 1);
    Ok(())
}

#[test]
fn after_an_upgrade_the_namespaces_that_had_the_keys_keep_them_until_told_otherwise() -> Result<()> {
    let mut world = two_tenants()?;
    world.server.delete(&today("b"));
    world.settle()?;
    world.server.edit(&repo(), |it| it["status"]["pathPrefixes"] = json!([]));
    world.restart_operator();
    world.settle()?;
    assert_eq!(back_up_again(&mut world, "second")?, ["all", "/b"]);
    let notice = |world: &World| condition(world.server.get(&repo()).unwrap(), "Notice").to_string();
    assert!(notice(&world).contains("the namespace a can read the store's keys"));

    world.server.edit(&repo(), |it| it["spec"]["directAccessNamespaces"] = json!([]));
    world.settle()?;
    assert_eq!(back_up_again(&mut world, "third")?, ["/a", "/b"]);
    assert_eq!(notice(&world), "null");
    Ok(())
}

#[test]
fn no_variable_and_no_forged_status_leads_into_another_folder_even_with_the_stores_keys() -> Result<()> {
    let mut world = two_tenants()?;
    world.server.edit(&repo(), |it| it["spec"]["directAccessNamespaces"] = json!(["*"]));
    let [theirs, own] = ["a", "b"].map(|it| status(&world, &today(it))["path"].as_str().unwrap().to_owned());
    let from_secret = json!({"name": env::FULL_PATH, "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}});
    let paths = [theirs.clone(), format!("{own}/../../../..{theirs}"), "/b/$(UP)".into()];
    for variable in paths.iter().map(|path| json!({"name": env::BASE_PATH, "value": path})).chain([from_secret]) {
        let copy = world.apply(&copy_in_b("b", json!([variable])))?.unwrap();
        world.settle()?;
        let waits = status(&world, &copy)["waits"].to_string();
        assert!(waits.contains("outside the folder of its namespace"), "{variable}: {waits}");
        world.server.delete(&copy);
        world.settle()?;
    }

    world.server.edit(&Key::new(Kind::BackupPolicy, "b", POLICY), |policy| {
        policy["metadata"]["annotations"][annotation::UNSYNCED] = "true".into();
        policy["spec"]["backupMethods"][0]["env"] = json!([{"name": env::BASE_PATH, "value": theirs}]);
    });
    let overwriting = world.apply(&within("b", backup("over")))?.unwrap();
    world.server.edit(&today("b"), |it| it["status"]["path"] = theirs.as_str().into());
    world.server.delete(&today("b"));
    world.settle()?;
    for backup in [overwriting, today("b")] {
        let status = status(&world, &backup);
        assert!(status["message"].to_string().contains("outside the folder of its namespace"), "{status}");
    }
    assert!(world.workers.folders.contains(&theirs));
    Ok(())
}

#[test]
fn a_backup_that_allows_another_namespace_is_lent_alone_and_only_for_reading() -> Result<()> {
    let mut world = two_tenants()?;
    let copy = world.apply(&copy_in_b("a", json!([])))?.unwrap();
    assert_eq!(grants(&mut world)?.len(), 0);
    world.server.edit(&today("a"), |it| it["metadata"]["annotations"][annotation::ALLOWED_NAMESPACES] = "b".into());
    let grant = grants(&mut world)?.remove("b").flatten().unwrap();
    assert_eq!(json!([grant.owned, grant.readable]), json!([["/b"], [status(&world, &today("a"))["path"]]]));
    assert_eq!(status(&world, &copy)["phase"], "Running");
    Ok(())
}

#[test]
fn the_gateway_is_replaced_when_its_node_is_lost_and_serves_throughout_an_upgrade() -> Result<()> {
    let mut world = two_tenants()?;
    let first = gateways(&world).remove(0);
    // The finalizer stands for a kubelet that does not answer.
    world.server.edit(&first, |pod| {
        pod["metadata"]["finalizers"] = json!(["example.com/lost"]);
        pod["status"]["conditions"][0]["status"] = "False".into();
    });
    world.settle()?;
    let second = gateways(&world);
    assert!(second.len() == 1 && second[0] != first, "{second:?}");

    world.agent_image = "newer".into();
    world.restart_operator();
    world.settle_with(|world, _| {
        anyhow::ensure!(!gateways(world).is_empty(), "no gateway serves");
        Ok(())
    })?;
    let third = gateways(&world);
    assert!(third.len() == 1 && third != second, "{third:?}");
    Ok(())
}

#[test]
fn every_worker_fits_under_a_quota() -> Result<()> {
    let mut world = new_world()?;
    let mut original = cluster(with_log());
    let mut count = 0;
    let amounts = json!({"cpu": "1", "memory": "1Gi"});
    original["spec"]["componentSpecs"][0]["resources"] = json!({"requests": amounts, "limits": amounts});
    original["metadata"]["annotations"] = json!({annotation::VERIFY: "true"});
    world.apply(&original)?;
    world.settle_with(|_, write| {
        let pod = write.map(|write| &write.body).filter(|it| it["spec"]["containers"][0]["name"] == "worker");
        let containers = pod.into_iter().flat_map(|pod| ["containers", "initContainers"].map(|it| &pod["spec"][it]));
        for container in containers.filter_map(Value::as_array).flatten() {
            for [side, name] in [["requests", "cpu"], ["requests", "memory"], ["limits", "cpu"], ["limits", "memory"]] {
                anyhow::ensure!(container["resources"][side][name].is_string(), "{container}");
            }
            count += 1;
        }
        Ok(())
    })?;
    // The check, the gateway, the archive, the full backup, two descriptions, and the restore's two containers.
    assert!(count >= 8, "{count}");
    Ok(())
}
