//! The StorageProviders, which belong to no engine. They have the names and parameters of KubeBlocks' own.

use ashlar_api::{
    backup::{ProviderSchema, StorageProvider, StorageProviderSpec},
    ops_definition::OpsSchema,
};
use serde_json::{Map, json};

/// The start of every store's settings. Without a key, the store identifies the worker by its ServiceAccount.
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
server_side_encryption = {{ .Parameters.serverSideEncryption }}
sse_kms_key_id = {{ .Parameters.sseKmsKeyId }}
object_lock = {{ .Parameters.objectLock }}
";
const S3_PARAMETERS: [&str; 8] = [
    "accessKeyId",
    "secretAccessKey",
    "bucket",
    "region",
    "forcePathStyle",
    "serverSideEncryption",
    "sseKmsKeyId",
    "objectLock",
];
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

/// A store that speaks the S3 protocol.
struct S3Store {
    name: &'static str,
    /// The value of `provider` in the settings.
    provider: &'static str,
    /// A template expression for the endpoint, used unless the BackupRepo gives one.
    default_endpoint: &'static str,
    /// The parameters that a BackupRepo must give.
    required: &'static [&'static str],
}

const S3_STORES: [S3Store; 7] = [
    S3Store { name: "s3", provider: "AWS", default_endpoint: r#""""#, required: &["bucket", "region"] },
    S3Store { name: "s3-compatible", provider: "Other", default_endpoint: r#""""#, required: &["bucket", "endpoint"] },
    S3Store { name: "minio", provider: "Minio", default_endpoint: r#""""#, required: &["bucket", "endpoint"] },
    S3Store {
        name: "gcs-s3comp",
        provider: "GCS",
        default_endpoint: r#""storage.googleapis.com""#,
        required: &["bucket"],
    },
    S3Store {
        name: "oss",
        provider: "Alibaba",
        default_endpoint: r#"(printf "oss-%s.aliyuncs.com" .Parameters.region)"#,
        required: &["bucket", "region"],
    },
    S3Store {
        name: "cos",
        provider: "TencentCOS",
        default_endpoint: r#"(printf "cos.%s.myqcloud.com" .Parameters.region)"#,
        required: &["bucket", "region"],
    },
    S3Store {
        name: "obs",
        provider: "HuaweiOBS",
        default_endpoint: r#"(printf "obs.%s.myhuaweicloud.com" .Parameters.region)"#,
        required: &["bucket", "region"],
    },
];

pub fn providers() -> Vec<StorageProvider> {
    let others = [
        object_store("gcs", GOOGLE, &["bucket", "serviceAccountKey"], &["bucket"]),
        object_store("azureblob", AZURE, &["accountName", "accountKey", "container"], &["accountName", "container"]),
        volume(),
    ];
    S3_STORES.iter().map(s3).chain(others).collect()
}

fn s3(store: &S3Store) -> StorageProvider {
    let S3Store { name, provider, default_endpoint, required } = store;
    let settings =
        format!("{S3}provider = {provider}\nendpoint = {{{{ .Parameters.endpoint | default {default_endpoint} }}}}\n");
    object_store(name, &settings, &S3_PARAMETERS, required)
}

fn object_store(name: &str, settings: &str, own_parameters: &[&str], required: &[&str]) -> StorageProvider {
    let parameters = [own_parameters, &["endpoint", "insecure", "retries"]].concat();
    let spec = StorageProviderSpec {
        datasafed_config_template: [COMMON, settings].concat(),
        parameters_schema: Some(schema(&parameters, required)),
        ..Default::default()
    };
    StorageProvider::new(name, spec)
}

fn volume() -> StorageProvider {
    let spec = StorageProviderSpec {
        persistent_volume_claim_template: CLAIM.into(),
        parameters_schema: Some(schema(&["storageClassName", "accessMode", "volumeMode"], &[])),
        ..Default::default()
    };
    StorageProvider::new("pvc", spec)
}

/// All parameters are strings.
fn schema(parameters: &[&str], required: &[&str]) -> ProviderSchema {
    let properties = Map::from_iter(parameters.iter().map(|&name| (name.to_owned(), json!({"type": "string"}))));
    let open_api = json!({"type": "object", "properties": properties, "required": required});
    ProviderSchema { schema: OpsSchema { open_api: Some(open_api) }, ..Default::default() }
}
