//! The Secrets of accounts, for one Component or shared by shards.
//!
//! A generated password exists nowhere else, so its Secret has a finalizer. When someone deletes it, a copy is
//! saved before the finalizer is removed, and the Secret is created again from the copy.

pub mod backed_up;
mod password;

use ashlar_api::{
    AccountOverride, Cluster, PasswordConfig, Reason, SystemAccount, Wait,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels};
use ashlar_runtime::{Context, Event, digest::digest};
use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::json;

use crate::{accounts::backed_up::inherited_password, deletion, restore_request::RestoreRequest};

pub const USERNAME: &str = "username";
pub const PASSWORD: &str = "password";
pub const HOST: &str = "host";
const SAVED: &str = "-saved";

/// The value under `key`, if it is there and is UTF-8.
pub fn text<'a>(secret: &'a Secret, key: &str) -> Option<&'a str> {
    str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok()
}

/// The component that `CLUSTER-conn-credential` is for. Applications read that Secret, so it outlives the field that
/// asked for it, which is easily lost when a manifest is converted by hand.
pub fn connection_component(ctx: &Context, cluster: &Cluster) -> Option<String> {
    if let Some(source) = &cluster.spec.connection_credential {
        return Some(source.component_name.clone());
    }
    let secret = ctx.get::<Secret>(cluster.namespace(), &names::connection_secret(cluster.name()))?;
    let is_ours = secret.is_owned_by(cluster) && secret.annotation(annotation::APPLIED).is_some();
    let host = text(secret, HOST).filter(|_| is_ours)?;
    Some(host.strip_prefix(cluster.name())?.strip_prefix('-')?.into())
}

pub fn require_text<'a>(secret: &'a Secret, key: &str) -> Result<&'a str, Wait> {
    text(secret, key).ok_or_else(|| missing_key(secret, key))
}

pub fn missing_key(object: &dyn AnyObject, key: &str) -> Wait {
    let wait = object.key().wait(Reason::MissingKey, format!("it has no text under the key {key:?}"));
    wait.with_remedy("Add the key, or correct what refers to it.")
}

/// Reads a Secret for an object in the namespace `reader`. A Secret of another namespace must [allow](allows) that.
pub fn borrow<'a>(ctx: &Context<'a>, reader: &str, namespace: &str, name: &str) -> Result<&'a Secret, Wait> {
    if namespace.is_empty() || namespace == reader {
        return ctx.require(reader, name);
    }
    // One answer for both cases, so that nobody learns which Secrets another namespace has.
    let secret = ctx.get::<Secret>(namespace, name).filter(|secret| allows(*secret, reader));
    secret.ok_or_else(|| not_allowed(&Key::new(Kind::Secret, namespace, name), reader))
}

/// Whether the object's annotation lets objects in the namespace `reader` use it.
pub fn allows(object: &dyn AnyObject, reader: &str) -> bool {
    let allowed = object.annotation(annotation::ALLOWED_NAMESPACES).unwrap_or_default();
    allowed.split(',').map(str::trim).any(|allowed| allowed == reader || allowed == "*")
}

pub fn not_allowed(key: &Key, reader: &str) -> Wait {
    key.wait(Reason::NotAllowed, format!("it does not exist, or does not allow namespace {reader} to read it"))
        .with_remedy(format!("Annotate it with {}={reader}.", annotation::ALLOWED_NAMESPACES))
}

/// A digest of a password. It may be stored only on the Secret itself, whose readers know the password anyway.
pub fn revision(secret: &dyn AnyObject, password: &str) -> String {
    digest(&(secret.namespace(), secret.name(), password))
}

/// Checks a password that a user has put into a Secret. `subject` is whose password it is.
pub fn check_password<'p>(secret: &Secret, subject: &str, password: &'p str) -> Result<&'p str, Wait> {
    let fault = if password.is_empty() {
        "is empty".to_owned()
    } else if password.contains(char::is_control) {
        "holds a line break or another control character".into()
    } else if password.len() > password::MAX_BYTES {
        format!("is longer than {} bytes", password::MAX_BYTES)
    } else {
        return Ok(password);
    };
    let wait = secret.key().wait(Reason::InvalidSpec, format!("the password for {subject} {fault}"));
    Err(wait.with_remedy("Correct the Secret. `echo` adds a line break; `printf` does not."))
}

/// A password of letters and digits that follows from `seed` alone.
pub fn derive_password(seed: String) -> String {
    let policy = PasswordConfig { length: Some(32), num_digits: Some(6), seed, ..Default::default() };
    // This policy can be met.
    password::generate(&policy, [0; 32]).unwrap_or_default()
}

/// One account of a definition, and the Secret that is to hold its password.
pub struct Account<'a> {
    pub definition: &'a SystemAccount,
    pub settings: Option<&'a AccountOverride>,
    pub owner: &'a dyn AnyObject,
    pub secret: String,
    pub labels: Labels,
    pub annotations: Labels,
    /// The volumes outlive `owner`, so the Secret gets no owner reference that a cascading deletion could follow.
    pub is_retained: bool,
    /// Set while the engine is being restored. The account may then inherit its password from the Backup.
    pub restore_request: Option<RestoreRequest>,
}

impl Account<'_> {
    /// The password that the user gives, if there is a `secretRef`.
    pub fn given<'p>(&self, ctx: &Context<'p>) -> Result<Option<&'p str>, Wait> {
        let Some((settings, source)) =
            self.settings.and_then(|settings| Some((settings, settings.secret_ref.as_ref()?)))
        else {
            return Ok(None);
        };
        let secret = borrow(ctx, self.owner.namespace(), &source.namespace, &source.name)?;
        let wanted = &settings.secret_ref_revision;
        if let Some(held) =
            secret.annotation(annotation::SECRET_REVISION).filter(|revision| !wanted.is_empty() && revision != wanted)
        {
            let message = format!("its revision is {held}, but account {} asks for {wanted}", settings.name);
            let remedy = "Set secretRefRevision to the Secret's, or leave it out to follow the Secret.";
            return Err(secret.key().wait(Reason::RevisionMismatch, message).with_remedy(remedy));
        }
        let password = require_text(secret, if source.password.is_empty() { PASSWORD } else { &source.password })?;
        check_password(secret, &format!("account {}", settings.name), password).map(Some)
    }

    /// Creates, repairs or restores the account's Secret. Returns it once it holds a password.
    pub fn keep<'p>(&self, ctx: &mut Context<'p>) -> Result<&'p Secret, Wait> {
        let namespace = self.owner.namespace();
        let saved_name = format!("{}{SAVED}", self.secret);
        let live = ctx.get::<Secret>(namespace, &self.secret);
        let saved = ctx.get::<Secret>(namespace, &saved_name);
        let saved = saved.filter(|saved| saved.label(label::ACCOUNT) == self.definition.name);
        let copy = |from: &Secret, name: &str| {
            let metadata = ObjectMeta { annotations: from.metadata.annotations.clone(), ..self.metadata(name) };
            Secret { metadata, data: from.data.clone(), ..Default::default() }
        };
        match (live, saved) {
            (Some(live), None) if live.is_terminating() => ctx.create(&copy(live, &saved_name), None),
            (Some(live), Some(_)) if live.is_terminating() => ctx.remove_our_finalizers(live),
            (Some(live), saved) => {
                // A Secret without an owner was made in advance by the user, and is meant to be used.
                if live.controller().is_some() {
                    ctx.check_ownership(live, Some(&self.owner.as_owner()))?;
                }
                if let Some(saved) = saved {
                    deletion::discard(ctx, saved);
                }
                require_text(live, PASSWORD)?;
                if ctx.set_owner(live, Some(self.owner).filter(|_| !self.is_retained))
                    && ctx.add_finalizer(live, finalizer::COMPONENT)
                {
                    self.repair_metadata(ctx, live);
                }
                return Ok(live);
            }
            (None, Some(saved)) => {
                let event = Event::warning("Restored", format!("restored Secret {}, which was deleted", self.secret));
                ctx.create(&copy(saved, &self.secret), Some(event));
            }
            (None, None) => {
                let secret = self.first_secret(ctx)?;
                ctx.create(&secret, None);
            }
        }
        Err(live.map_or_else(
            || Key::new(Kind::Secret, namespace, &self.secret).wait(Reason::Reconciling, "it is being created"),
            |live| deletion::terminating(live),
        ))
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let mut labels = self.labels.clone();
        labels.insert(label::ACCOUNT.into(), self.definition.name.clone());
        let annotations = Some(self.annotations.clone());
        let finalizers = Some(vec![finalizer::COMPONENT.into()]);
        ObjectMeta { annotations, finalizers, ..self.owner.child(name, labels) }
    }

    fn first_secret(&self, ctx: &Context) -> Result<Secret, Wait> {
        let given = self.given(ctx)?.map(String::from);
        let restore_request = self.restore_request.as_ref().filter(|request| request.inherits_passwords);
        let inherited = restore_request
            .map_or(Ok(None), |restore_request| inherited_password(ctx, restore_request, &self.definition.name));
        let inherited = inherited.or_else(|missing| given.clone().map(Some).ok_or(missing))?;
        let mut metadata = self.metadata(&self.secret);
        if inherited.is_some() && restore_request.is_some_and(|restore_request| !restore_request.volumes.is_empty()) {
            metadata.annotations.get_or_insert_default().insert(annotation::ACCOUNT_PROVISIONED.into(), "true".into());
        }
        let password = match inherited.or(given) {
            Some(known) => known,
            None => {
                let own = self.settings.and_then(|settings| settings.password_config.as_ref());
                let defined = [&self.definition.password_config, &self.definition.password_generation_policy];
                let policy = own.or(defined.into_iter().flatten().next());
                password::generate(policy.unwrap_or(&PasswordConfig::default()), ctx.random(&self.secret))
                    .map_err(|cause| self.owner.key().invalid(format!("account {}: {cause}", self.definition.name)))?
            }
        };
        let data = [(USERNAME, self.definition.name.clone()), (PASSWORD, password)];
        let data = data.map(|(key, text)| (key.to_owned(), ByteString(text.into())));
        Ok(Secret { metadata, data: Some(data.into()), ..Default::default() })
    }

    fn repair_metadata(&self, ctx: &mut Context, live: &Secret) {
        let wanted = self.metadata(&self.secret);
        let is_labelled = wanted.labels.iter().flatten().all(|(name, value)| live.label(name) == value);
        let is_annotated = self.annotations.iter().all(|(name, value)| live.annotation(name) == Some(value));
        if !is_labelled || !is_annotated {
            ctx.patch(live, json!({"metadata": {"labels": wanted.labels, "annotations": self.annotations}}), None);
        } else if text(live, USERNAME).is_none() {
            ctx.patch(live, json!({"stringData": {USERNAME: self.definition.name}}), None);
        }
    }
}

/// Stores a password together with the annotation that describes it.
pub fn store_password(ctx: &mut Context, secret: &Secret, password: &str, revision_annotation: &str) {
    let revision = revision(secret, password);
    let is_new = text(secret, PASSWORD) != Some(password);
    if is_new || secret.annotation(revision_annotation) != Some(&revision) {
        let event = Event::normal("PasswordChanged", format!("Secret {} has a new password", secret.name()));
        let annotations = json!({revision_annotation: revision});
        let patch = json!({"metadata": {"annotations": annotations}, "data": {PASSWORD: ByteString(password.into())}});
        ctx.patch(secret, patch, is_new.then_some(event));
    }
}

/// Deletes an object of an owner that is going. If the volumes stay their accounts do too: the data is no use without
/// them.
pub fn dispose(ctx: &mut Context, object: &dyn AnyObject, volumes_stay: bool) {
    if !volumes_stay || object.kind() != Kind::Secret || object.label(label::ACCOUNT).is_empty() {
        deletion::discard(ctx, object);
    } else if object.has_finalizer(finalizer::COMPONENT) {
        ctx.remove_our_finalizers(object);
    } else {
        ctx.set_owner(object, None);
    }
}
