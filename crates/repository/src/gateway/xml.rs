//! The XML documents of S3, with the fields that a [`crate::Repository`] reads.

use jiff::Timestamp;
use object_store::{ObjectMeta, list::PaginatedListResult, multipart::PartId, path::Path};

fn element(name: &str, content: &str) -> String {
    format!("<{name}>{content}</{name}>")
}

fn text(name: &str, text: &str) -> String {
    element(name, &text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

pub fn modified(object: &ObjectMeta) -> Timestamp {
    Timestamp::from_second(object.last_modified.timestamp()).unwrap_or_default()
}

pub fn begun(upload: &str) -> String {
    element("InitiateMultipartUploadResult", &text("UploadId", upload))
}

pub fn completed(tag: &str) -> String {
    element("CompleteMultipartUploadResult", &text("ETag", tag))
}

/// Encodes the store's ID for a part as an ETag. The ID itself may not be valid in a header.
pub fn part_tag(part: &PartId) -> String {
    hex::encode(&part.content_id)
}

/// Returns the part IDs in a request to complete an upload, in order.
pub fn parts(request: &[u8]) -> Option<Vec<PartId>> {
    let part = |rest: &str| {
        let bytes = hex::decode(rest.split_once("</ETag>")?.0).ok()?;
        Some(PartId { content_id: String::from_utf8(bytes).ok()? })
    };
    str::from_utf8(request).ok()?.split("<ETag>").skip(1).map(part).collect()
}

/// `depth` is the number of folders above the gateway's bucket.
pub fn listing(page: &PaginatedListResult, depth: usize) -> String {
    let key = |path: &Path| Vec::from_iter(path.as_ref().split('/').skip(depth)).join("/");
    let objects = page.result.objects.iter().map(|object| {
        let fields = [
            text("Key", &key(&object.location)),
            text("Size", &object.size.to_string()),
            text("LastModified", &modified(object).to_string()),
        ];
        element("Contents", &fields.concat())
    });
    let folder = |path: &Path| element("CommonPrefixes", &text("Prefix", &format!("{}/", key(path))));
    let next = page.page_token.iter().map(|token| text("NextContinuationToken", token));
    let entries = objects.chain(page.result.common_prefixes.iter().map(folder)).chain(next);
    element("ListBucketResult", &String::from_iter(entries))
}
