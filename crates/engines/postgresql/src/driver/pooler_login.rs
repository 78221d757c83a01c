//! The role by which a pooler looks up its clients' passwords. It may call one function, and do nothing else.

use anyhow::Result;
use postgres_protocol::escape::escape_literal;

use super::{Postgres, roles::create, session::AGENT};
use crate::hba::CERTIFICATE_GROUP;

/// The name of the role, and of the schema of its function.
pub const LOOKUP_ROLE: &str = "ashlar_pooler";
pub const LOOKUP_FUNCTION: &str = "ashlar_pooler.look_up";

impl Postgres {
    /// Creates or repairs the role while the Cluster has a pooler, and locks it afterwards.
    pub async fn reconcile_pooler_login(&self) -> Result<()> {
        let Some(configuration) = self.context.configuration().filter(|_| self.session.has_own_login()) else {
            return Ok(());
        };
        let query = format!(
            "SELECT rolpassword, rolcanlogin, has_database_privilege(oid, 'postgres', 'CONNECT') \
             AND has_function_privilege(oid, to_regprocedure('{LOOKUP_FUNCTION}(text)')::oid, 'EXECUTE') \
             FROM pg_authid WHERE rolname = '{LOOKUP_ROLE}'"
        );
        let [verifier, can_log_in, may_look_up] = self.session.row(&query).await?;
        let Some(password) = &configuration.pooler_password else {
            if can_log_in == "t" {
                self.session.repair(&format!("ALTER ROLE {LOOKUP_ROLE} NOLOGIN PASSWORD NULL")).await?;
            }
            return Ok(());
        };
        let new_verifier = self.new_verifier(LOOKUP_ROLE, Some(&verifier), password);
        if new_verifier.is_none() && can_log_in == "t" && may_look_up == "t" {
            return Ok(());
        }
        tracing::info!("making or repairing role {LOOKUP_ROLE}");
        let verifier = escape_literal(&new_verifier.unwrap_or(verifier));
        // PgBouncer does not know when a password expires, so the function leaves an expired one out. It also
        // leaves out a login that needs a certificate, which could otherwise get a connection that is in the pool.
        let statements = format!(
            "{}; ALTER ROLE {LOOKUP_ROLE} LOGIN PASSWORD {verifier}; GRANT CONNECT ON DATABASE postgres TO {LOOKUP_ROLE}; \
             CREATE SCHEMA IF NOT EXISTS {LOOKUP_ROLE}; GRANT USAGE ON SCHEMA {LOOKUP_ROLE} TO {LOOKUP_ROLE}; \
             CREATE OR REPLACE FUNCTION {LOOKUP_FUNCTION}(text) RETURNS TABLE (login name, verifier text) \
             LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ \
             SELECT rolname, CASE WHEN rolvaliduntil < now() THEN NULL ELSE rolpassword END FROM pg_authid \
             WHERE rolname = $1 AND rolcanlogin AND rolname <> '{AGENT}' AND NOT EXISTS (SELECT FROM pg_auth_members m \
             LEFT JOIN pg_auth_members n ON n.member = m.roleid \
             WHERE m.member = pg_authid.oid AND to_regrole('{CERTIFICATE_GROUP}')::oid IN (m.roleid, n.roleid)) $$; \
             REVOKE ALL ON FUNCTION {LOOKUP_FUNCTION}(text) FROM PUBLIC; \
             GRANT EXECUTE ON FUNCTION {LOOKUP_FUNCTION}(text) TO {LOOKUP_ROLE}",
            create(LOOKUP_ROLE)
        );
        self.session.repair(&statements).await
    }
}
