//! The StorageProviders, under upstream's names and with its parameters.

use serde_json::{Map, Value, json};

/// Without a key, the store is to know the worker by its ServiceAccount.
const COMMON: &str = r#"[storage]
env_auth = {{ ne .Parameters.serviceAccountName "" }}
no_check_certificate = {{ .Parameters.insecure }}
low_level_retries = {{ .Parameters.retries }}
"#;
const S3: &str = "type = s3
access_key_id = {{ .Parameters.accessKeyId }}
secret_access_key = {{ .Parameters.secretAccessKey }}
region = {{ .Parameters.region }}
force_path_style = {{ .Parameters.forcePathStyle }}
root = {{ .Parameters.bucket }}
";
const GOOGLE: &str = "type = gcs
service_account_credentials = {{ .Parameters.serviceAccountKey }}
endpoint = {{ .Parameters.endpoint }}
root = {{ .Parameters.bucket }}
";
const AZURE: &str = "type = azureblob
account = {{ .Parameters.accountName }}
key = {{ .Parameters.accountKey }}
endpoint = {{ .Parameters.endpoint }}
root = {{ .Parameters.container }}
";
const CLAIM: &str = r#"spec:
  storageClassName: {{ .Parameters.storageClassName | quote }}
  accessModes: [{{ .Parameters.accessMode | default "ReadWriteOnce" | quote }}]
  volumeMode: {{ .Parameters.volumeMode | default "Filesystem" | quote }}
"#;

/// Each with the provider's name in the settings, its endpoint unless one is given, and what else it must be given.
const S3_STORES: [(&str, &str, &str, Option<&str>); 7] = [
    ("s3", "AWS", r#""""#, Some("region")),
    ("s3-compatible", "Other", r#""""#, Some("endpoint")),
    ("minio", "Minio", r#""""#, Some("endpoint")),
    ("gcs-s3comp", "GCS", r#""storage.googleapis.com""#, None),
    ("oss", "Alibaba", r#"(printf "oss-%s.aliyuncs.com" .Parameters.region)"#, Some("region")),
    ("cos", "TencentCOS", r#"(printf "cos.%s.myqcloud.com" .Parameters.region)"#, Some("region")),
    ("obs", "HuaweiOBS", r#"(printf "obs.%s.myhuaweicloud.com" .Parameters.region)"#, Some("region")),
];

fn provider(name: &str, (field, template): (&str, String), parameters: &[&str], required: &[&str]) -> String {
    let properties = Map::from_iter(parameters.iter().map(|name| (name.to_string(), json!({"type": "string"}))));
    let schema = json!({"type": "object", "properties": properties, "required": required});
    let provider: Value = json!({
        "apiVersion": "dataprotection.kubeblocks.io/v1alpha1",
        "kind": "StorageProvider",
        "metadata": {"name": name},
        "spec": {field: template, "parametersSchema": {"openAPIV3Schema": schema}},
    });
    format!("{provider:#}\n")
}

pub fn manifests() -> Vec<String> {
    let store = |name, settings: &str, own: &[&str], required: &[&str]| {
        let template = ("datasafedConfigTemplate", [COMMON, settings].concat());
        provider(name, template, &[own, &["endpoint", "insecure", "retries"]].concat(), required)
    };
    let s3 = S3_STORES.map(|(name, brand, endpoint, needed)| {
        let settings =
            format!("{S3}provider = {brand}\nendpoint = {{{{ .Parameters.endpoint | default {endpoint} }}}}\n");
        let own = ["accessKeyId", "secretAccessKey", "bucket", "region", "forcePathStyle"];
        store(name, &settings, &own, &Vec::from_iter(["bucket"].into_iter().chain(needed)))
    });
    let others = [
        store("gcs", GOOGLE, &["bucket", "serviceAccountKey"], &["bucket"]),
        store("azureblob", AZURE, &["accountName", "accountKey", "container"], &["accountName", "container"]),
        provider(
            "pvc",
            ("persistentVolumeClaimTemplate", CLAIM.into()),
            &["storageClassName", "accessMode", "volumeMode"],
            &[],
        ),
    ];
    s3.into_iter().chain(others).collect()
}
