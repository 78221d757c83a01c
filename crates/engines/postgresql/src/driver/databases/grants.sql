-- Continues a WITH clause whose `input` has one row: the login, the database's owner, and the wanted privileges.
roles AS (
    SELECT input.login, input.owner, l.oid AS login_id, o.oid AS owner_id
    FROM input JOIN pg_roles l ON l.rolname = input.login JOIN pg_roles o ON o.rolname = input.owner
),
wanted AS (
    SELECT w.* FROM input, json_to_recordset(input.wanted) AS w(kind text, schema text, "table" text, privilege text)
),
-- An extension sets the privileges on its own objects, and some of those control the server.
members AS (SELECT classid, objid FROM pg_depend WHERE deptype = 'e'),
schemas AS (
    SELECT * FROM pg_namespace n
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema' AND (n.tableoid, n.oid) NOT IN (TABLE members)
),
objects AS (
    SELECT 'SCHEMA' AS kind, nspname::text AS schema, NULL::text AS "table", '' AS prefix,
        format('SCHEMA %I', nspname) AS target, nspacl AS acl, nspowner AS owner_id, NULL::oid AS relation
    FROM schemas
    UNION ALL
    SELECT 'TABLE', nspname, relname, '', format('TABLE %I.%I', nspname, relname), relacl, relowner, c.oid
    FROM pg_class c JOIN schemas n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND (c.tableoid, c.oid) NOT IN (TABLE members)
    UNION ALL
    -- A sequence goes with the table whose column it belongs to.
    SELECT 'SEQUENCE', nspname, t.relname, '', format('SEQUENCE %I.%I', nspname, c.relname), c.relacl, c.relowner, NULL
    FROM pg_class c JOIN schemas n ON n.oid = c.relnamespace
    LEFT JOIN pg_depend d ON d.classid = c.tableoid AND d.objid = c.oid AND d.refclassid = c.tableoid AND d.deptype IN ('a', 'i')
    LEFT JOIN pg_class t ON t.oid = d.refobjid
    WHERE c.relkind = 'S' AND (c.tableoid, c.oid) NOT IN (TABLE members)
    UNION ALL
    -- The objects that the database's owner has yet to create.
    SELECT kind, NULL, NULL, format('ALTER DEFAULT PRIVILEGES FOR ROLE %I ', owner), kind || 'S', defaclacl, owner_id, NULL
    FROM roles CROSS JOIN (VALUES ('SCHEMA', 'n'), ('TABLE', 'r'), ('SEQUENCE', 'S')) AS kinds(kind, letter)
    LEFT JOIN pg_default_acl ON defaclrole = owner_id AND defaclnamespace = 0 AND defaclobjtype::text = letter
),
compared AS (
    SELECT prefix, target, login, login_id = r.owner_id AS is_owner,
        ARRAY(
            SELECT DISTINCT privilege FROM wanted w
            WHERE w.kind = o.kind AND (w.schema IS NULL OR w.schema = o.schema) AND (w."table" IS NULL OR w."table" = o."table")
        ) AS should,
        ARRAY(SELECT DISTINCT privilege_type FROM aclexplode(acl) WHERE grantee = login_id) AS has,
        ARRAY(
            SELECT privilege_type FROM pg_attribute, aclexplode(attacl) WHERE attrelid = relation AND grantee = login_id
        ) AS has_on_columns
    FROM objects o, roles r
    WHERE NOT pg_has_role(login_id, o.owner_id, 'USAGE')
)
SELECT format('%sGRANT %s ON %s TO %I', prefix, array_to_string(should, ', '), target, login) AS statement, NULL AS missing
FROM compared WHERE NOT has @> should
UNION ALL
-- This also revokes the privilege on the table's columns.
SELECT format('%sREVOKE %s ON %s FROM %I CASCADE', prefix, privilege, target, login), NULL
FROM compared, unnest(has || has_on_columns) AS privilege WHERE NOT is_owner AND privilege <> ALL (should)
UNION ALL
-- PostgreSQL 14 lets every role that can connect create tables here.
SELECT 'REVOKE CREATE ON SCHEMA public FROM PUBLIC', NULL
FROM schemas, aclexplode(nspacl) WHERE nspname = 'public' AND grantee = 0 AND privilege_type = 'CREATE'
UNION ALL
SELECT NULL, concat_ws('.', w.schema, w."table") FROM wanted w
WHERE w.schema IS NOT NULL AND (w.kind = 'SCHEMA' OR w.kind = 'TABLE' AND w."table" IS NOT NULL)
    AND NOT EXISTS (SELECT FROM objects o WHERE (o.kind, o.schema) = (w.kind, w.schema) AND o."table" IS NOT DISTINCT FROM w."table")
