//! Asking a gRPC server to describe a method, by version 1 of server reflection.

use std::collections::BTreeMap;

use anyhow::Context as _;
use prost::Message;
use prost_reflect::{DescriptorPool, MethodDescriptor, prost_types::FileDescriptorProto};

use super::grpc::Channel;

#[derive(Message)]
struct Request {
    #[prost(string, optional, tag = "3")]
    file_by_name: Option<String>,
    #[prost(string, optional, tag = "4")]
    file_with_symbol: Option<String>,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "4")]
    found: Option<Files>,
}

#[derive(Clone, PartialEq, Message)]
struct Files {
    #[prost(message, repeated, tag = "1")]
    files: Vec<FileDescriptorProto>,
}

pub async fn find_method(channel: &mut Channel, service: &str, method: &str) -> anyhow::Result<MethodDescriptor> {
    let mut files = BTreeMap::new();
    let mut request = Request { file_by_name: None, file_with_symbol: Some(service.to_owned()) };
    // Some servers send a file's imports along with it, and others must be asked for each.
    loop {
        let response = channel.call("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", &request).await;
        let found = Response::decode(response.context("server reflection failed")?)?.found.unwrap_or_default();
        let known = files.len();
        files.extend(found.files.into_iter().map(|file| (file.name().to_owned(), file)));
        let wanted = request.file_by_name.as_deref().unwrap_or(service);
        anyhow::ensure!(files.len() > known, "the server does not describe {wanted}");
        let mut imports = files.values().flat_map(|file| &file.dependency);
        let Some(missing) = imports.find(|name| !files.contains_key(*name)) else { break };
        request = Request { file_by_name: Some(missing.clone()), file_with_symbol: None };
    }
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_protos(files.into_values())?;
    let found = pool.get_service_by_name(service).and_then(|service| service.methods().find(|m| m.name() == method));
    found.with_context(|| format!("{service} has no method {method}"))
}
