BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('0b36c4c5-fd29-41f4-adc4-1efa54fbdf58','1',1798801966000,1798801966000,'baton');
CREATE TABLE baton_counters (
	name TEXT NOT NULL, 
	used BIGINT, 
	ends_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "baton_counters" VALUES('default unfinished jobs',2,NULL);
CREATE TABLE baton_facts (
	name TEXT NOT NULL, 
	value TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "baton_facts" VALUES('version','1');
INSERT INTO "baton_facts" VALUES('link secret','b84c0639c6d4ac7624df3ec290db80f302027922cbf43e216573c5127997e6d1');
CREATE TABLE baton_gateways (
	id TEXT NOT NULL, 
	beat BIGINT, 
	PRIMARY KEY (id)
);
INSERT INTO "baton_gateways" VALUES('d915778caf554bfab8b28897e312bd1a',4);
CREATE TABLE baton_jobs (
	number INTEGER NOT NULL, 
	id TEXT, 
	key_name TEXT, 
	model TEXT, 
	state TEXT, 
	attempt INTEGER, 
	priority INTEGER, 
	digest TEXT, 
	is_charged BOOLEAN, 
	created_at DOUBLE, 
	started_at DOUBLE, 
	ended_at DOUBLE, 
	expires_at DOUBLE, 
	step INTEGER, 
	total INTEGER, 
	error JSON, 
	template JSON, 
	"plan" JSON, 
	webhook_url TEXT, 
	notify_at DOUBLE, 
	notify_tries INTEGER, 
	summary BLOB, 
	events BLOB, 
	request BLOB, 
	PRIMARY KEY (number), 
	UNIQUE (id)
);
INSERT INTO "baton_jobs" VALUES(1,'job_37eca57d54472b443d11ca0180fc8d22','default','miniature','succeeded',0,0,'826d9a90bcbef01d1d55e1c7ae7c33007d190c92700ca445925ce8121725d76e',1,1798801967.78178,1.79880196783101344113e+09,1.79880196801807856559e+09,1.79940676801807856555e+09,4,4,NULL,'{"plain": false, "continue_final_message": false, "system_name": null, "mask_by_alpha": false, "seconds": null, "lenient": false}','{}','',NULL,0,X'0A116120666F7820696E2074686520736E6F7712096D696E696174757265200128013804',X'0A08120612028E0518020A13221110011A09696D6167652F706E67204028400A97012A94010A246A6F625F3337656361353764353434373262343433643131636130313830666338643232100118012204081018012A0B08041100000000000010403255090000ED64750DC63F110000E012ABFFA33F19000040464FB09A3F22160A02617211000060FBEE956A3F190000D40353BEA33F22170A03646974110000C0F8C8DE593F19000079F634DEBA3F290000E0BBA9C2733F',NULL);
INSERT INTO "baton_jobs" VALUES(2,'job_45a1e6f6e448295f73de6b9726e66d56','default','miniature','running',0,0,'2492bbadac95388a29c2d96bda7e854509910dbc116e4bfa00ce8c67e6228194',1,1.79880196804379343983e+09,1.79880196809179520602e+09,NULL,NULL,30,100,NULL,'{"plain": false, "continue_final_message": false, "system_name": null, "mask_by_alpha": false, "seconds": null, "lenient": false}','{}','',NULL,0,X'0A0F616E206F776C206174206E6967687412096D696E69617475726520012802320536347836343864',NULL,X'0A0F616E206F776C206174206E6967687412096D696E69617475726520012802320536347836343864');
INSERT INTO "baton_jobs" VALUES(3,'job_04ff766e80c2a97fda708c4963d57494','default','miniature','queued',0,0,'1833e849c81a420f96ef43b9a5e98107b62098dbfce837f27cea7af83903b7f8',1,1.79880196806545329096e+09,NULL,NULL,NULL,0,0,NULL,'{"plain": false, "continue_final_message": false, "system_name": null, "mask_by_alpha": false, "seconds": null, "lenient": false}','{}','',NULL,0,X'0A13612063617420696E207468652064657365727412096D696E696174757265200128033804',NULL,X'0A13612063617420696E207468652064657365727412096D696E696174757265200128033804');
CREATE TABLE baton_leftovers (
	folder TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (folder)
);
CREATE TABLE baton_usage (
	id TEXT NOT NULL, 
	time DOUBLE, 
	key_name TEXT, 
	model TEXT, 
	code TEXT, 
	images BIGINT, 
	pixels BIGINT, 
	frames BIGINT, 
	prompt_tokens BIGINT, 
	completion_tokens BIGINT, 
	passes DOUBLE, 
	seconds DOUBLE, 
	ar_seconds DOUBLE, 
	encoder_seconds DOUBLE, 
	dit_seconds DOUBLE, 
	vae_seconds DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "baton_usage" VALUES('e4eaf3f66942473d9895ce551423e5f4',1798801967.84056,'default','miniature','OK',1,4096,0,16,1,4.0,1.72139866000179608818e-01,3.85614339993480825796e-02,0.0,1.04953107999790518078e-01,0.0);
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('13516D9A19C0796072CF72E43079565E','model miniature',NULL,1,NULL,NULL,1,1,0.5,1798801966000,1798801966550,'baton',NULL,1,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('job_37eca57d54472b443d11ca0180fc8d22 1798801967.78178 0','{"namedArgs":{},"positionalArgs":["job_37eca57d54472b443d11ca0180fc8d22",1798801967.78178,0]}',1798801967000);
INSERT INTO "workflow_input" VALUES('job_45a1e6f6e448295f73de6b9726e66d56 1798801968.0437934 0','{"namedArgs":{},"positionalArgs":["job_45a1e6f6e448295f73de6b9726e66d56",1798801968.0437934,0]}',1798801968000);
INSERT INTO "workflow_input" VALUES('job_04ff766e80c2a97fda708c4963d57494 1798801968.0654533 0','{"namedArgs":{},"positionalArgs":["job_04ff766e80c2a97fda708c4963d57494",1798801968.0654533,0]}',1798801968000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('job_37eca57d54472b443d11ca0180fc8d22 1798801967.78178 0','null',NULL,1798801968000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('job_37eca57d54472b443d11ca0180fc8d22 1798801967.78178 0','SUCCESS','job',NULL,NULL,NULL,NULL,NULL,NULL,'d915778caf554bfab8b28897e312bd1a',1798801967000,1798801968000,'1',NULL,NULL,NULL,1,'model miniature',NULL,NULL,NULL,1798801967000,NULL,1002,'key default',NULL,NULL,NULL,'portable_json',NULL,0,0,1798801968000,'null',NULL,NULL,0,'baton','fcbc16bb-32f9-412e-886c-1641453fcbcb',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('job_45a1e6f6e448295f73de6b9726e66d56 1798801968.0437934 0','PENDING','job',NULL,NULL,NULL,NULL,NULL,NULL,'d915778caf554bfab8b28897e312bd1a',1798801968000,1798801968000,'1',NULL,NULL,NULL,1,'model miniature',NULL,NULL,NULL,1798801968000,NULL,1002,'key default',NULL,'e6af1768-8113-44c7-8c93-f5713a64e1a4',NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'baton','bb34e231-fb69-46ff-a6a2-5c520f1b3452',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('job_04ff766e80c2a97fda708c4963d57494 1798801968.0654533 0','ENQUEUED','job',NULL,NULL,NULL,NULL,NULL,NULL,NULL,1798801968000,1798801968000,'1',NULL,NULL,NULL,0,'model miniature',NULL,NULL,NULL,NULL,NULL,1002,'key default',NULL,NULL,NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'baton','57173a01-d7ad-434c-9828-f2942062d505',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX baton_jobs_in_state ON baton_jobs (key_name, state, number);
CREATE INDEX baton_jobs_expiring ON baton_jobs (expires_at);
CREATE INDEX baton_jobs_of_key ON baton_jobs (key_name, number);
CREATE INDEX baton_jobs_to_notify ON baton_jobs (notify_at);
CREATE INDEX ix_baton_leftovers_expires_at ON baton_leftovers (expires_at);
CREATE INDEX ix_baton_usage_time ON baton_usage (time);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
