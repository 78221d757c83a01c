-- Continues a WITH clause whose `input` has one row: the new owner, and whose objects it takes.
-- REASSIGN OWNED would also take a role's other databases, and fails for the first superuser.
former AS (
    SELECT r.oid, rolsuper FROM input, pg_roles r
    WHERE r.oid <> heir AND rolname !~ '^pg_' AND (takes_all OR rolname = ANY (input.former))
),
objects AS (
    SELECT tableoid AS class, oid, oid AS namespace, nspowner AS owner FROM pg_namespace
    UNION ALL SELECT tableoid, oid, relnamespace, relowner FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'c')
    UNION ALL SELECT tableoid, oid, typnamespace, typowner FROM pg_type WHERE typtype IN ('e', 'd', 'r')
    UNION ALL SELECT tableoid, oid, stxnamespace, stxowner FROM pg_statistic_ext
    -- A function that runs with a superuser's rights may need them. Any other owner is about to lose its tables.
    UNION ALL SELECT tableoid, oid, pronamespace, proowner FROM pg_proc
    WHERE oid >= 16384 AND NOT (prosecdef AND proowner IN (SELECT oid FROM former WHERE rolsuper))
),
steps AS (
    -- A policy that has applied to the tables' owner or to the login must go on doing so, or rows would seem to be gone.
    SELECT 1 AS step, format('ALTER POLICY %I ON %s TO %s', polname, polrelid::regclass,
        array_to_string((polroles || heir)::regrole[], ', ')) AS statement
    FROM input, pg_policy JOIN pg_class c ON c.oid = polrelid
    WHERE NOT polroles && ARRAY[0::oid, heir] AND EXISTS (
        SELECT FROM unnest(polroles) AS role JOIN former f ON f.oid = role
        WHERE role = relowner OR pg_has_role(heir, role, 'USAGE')
    )
    UNION ALL
    SELECT 2, format('ALTER %s %s OWNER TO %s',
        CASE o.type WHEN 'composite type' THEN 'type' WHEN 'statistics object' THEN 'statistics' ELSE o.type END,
        o.identity, heir::regrole)
    FROM input, objects x JOIN pg_namespace n ON n.oid = x.namespace, pg_identify_object(x.class, x.oid, 0) o
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
        -- Before PostgreSQL 15, the schema public belongs to the first superuser.
        AND (x.owner IN (SELECT oid FROM former) OR (x.class, nspname, x.owner) = (n.tableoid, 'public', 10))
        -- An extension keeps its objects, and a table's sequences follow it.
        AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = x.class AND objid = x.oid AND objsubid = 0
                AND (deptype IN ('e', 'i') OR deptype = 'a' AND o.type = 'sequence')
        )
    UNION ALL
    SELECT 3, format('ALTER LARGE OBJECT %s OWNER TO %s', m.oid, heir::regrole)
    FROM input, pg_largeobject_metadata m WHERE lomowner IN (SELECT oid FROM former)
)
SELECT statement FROM steps ORDER BY step
