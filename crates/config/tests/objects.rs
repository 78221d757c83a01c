//! Templates that read a pod and its volume claims.

use ashlar_config::render_objects;
use serde_json::json;

#[test]
fn functions_read_the_objects() {
    let data = json!({
        "n": 4_000_000,
        "volumes": [{"name": "data", "emptyDir": {}}],
        "containers": [{
            "name": "db",
            "resources": {"limits": {"cpu": "3500m", "memory": "8Gi"}},
            "ports": [{"name": "sql", "containerPort": 5432}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            "env": [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {}}],
        }],
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Ki"}}}}],
    });
    let render = |action: &str| {
        let source = format!("{{{{$c := getContainerByName .containers `db`}}}}{{{{{action}}}}}");
        render_objects("t", &source, &data).map_err(|error| error.to_string())
    };
    for (action, expected) in [
        ("list .n (gt .n 1) (eq .n 4000000)", "[4000000 true true]"),
        ("list (getContainerCPU $c) (getContainerMemory $c) (getContainerRequestMemory $c)", "[4 8589934592 0]"),
        ("list (getPortByName $c `sql`).containerPort (getVolumePathByName $c `data`)", "[5432 /data]"),
        ("list (getEnvByName $c `A`) (getEnvByName $c `C`) (getArgByName $c `a`)", "[1  ]"),
        ("list (getComponentPVCSizeByName . `data`) (getComponentPVCSizeByName . `log`)", "[1024 -1]"),
        ("getPVCByName .volumes `data`", "map[emptyDir:map[]]"),
        ("list (callBufferSizeByResource $c) (callBufferSizeByResource $c true)", "[4096M 6144M]"),
        ("list (fromYaml `a: 1`) (fromYamlArray `[b]`)", "[map[a:1] [b]]"),
        ("regexStringSubmatch `(a)(b)?` `ca`", "[a a ]"),
    ] {
        assert_eq!(render(action).as_deref(), Ok(expected), "{action}");
    }
    for (action, cause) in [
        ("getEnvByName $c `B`", "valueFrom"),
        ("failed `no %d` 1", "no 1"),
        ("import `a.b`", "refused"),
        ("call `a`", "refused"),
    ] {
        assert!(render(action).unwrap_err().contains(cause), "{action}");
    }
}
