//! The descriptions of the backups in a repository, and the tasks that concern whole backups.

use std::{fs, io::Cursor, path::Path};

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::backup::{
    ACCOUNTS_FILE, DESCRIPTION_FILE, Damage, Description, FILES_DIR, FORMAT_VERSION, FoundBackup, SETTINGS_FILE, Span,
    WorkerReport, env,
};
use ashlar_repository::{Damaged, Depth, datasafed};

use super::{
    Worker,
    index::{INDEX_FILE, Index, MARGIN, MissingPiece, Piece},
    read_json,
};

/// Leaves room for the rest of a report.
const MAX_FOUND_BYTES: usize = ashlar_protocol::MAX_MESSAGE_BYTES - (64 << 10);
const MAX_UNREADABLE: usize = 8;

impl Worker {
    fn in_folder(&self, name: &str) -> Result<String> {
        Ok(format!("{}/{name}", self.context.require(env::FOLDER)?))
    }

    async fn belongs_to_another_backup(&self) -> Result<bool> {
        let description: Option<Description> = self.read_json(&self.in_folder(DESCRIPTION_FILE)?).await?;
        Ok(description.is_some_and(|description| Some(description.uid) != self.context.var(env::UID)))
    }

    /// Fails if the folder belongs to another Backup. An earlier Backup of the same name may have retained its files.
    pub async fn check_folder_owner(&self) -> Result<()> {
        let folder = self.context.require(env::FOLDER)?;
        ensure!(
            !self.belongs_to_another_backup().await?,
            "{folder} holds an earlier backup of this name; choose another name"
        );
        Ok(())
    }

    pub async fn describe(&self) -> Result<()> {
        self.check_folder_owner().await?;
        let given = |name: &str| fs::read(Path::new(FILES_DIR).join(name));
        if let Ok(accounts) = given(ACCOUNTS_FILE) {
            ensure!(self.repository.encrypts(), "passwords are stored only with a passphrase");
            let path = self.in_folder(ACCOUNTS_FILE)?;
            self.repository.push(&path, Cursor::new(accounts), None, self.context.stopping()).await?;
        }
        let description: Description = serde_json::from_slice(&given(DESCRIPTION_FILE)?)?;
        self.write_json(&self.in_folder(DESCRIPTION_FILE)?, &description).await
    }

    /// Removes a backup's files. The description goes first, so that a partly removed backup never looks complete.
    pub async fn remove(&self) -> Result<()> {
        let repository = self.repository.plain();
        let description = self.in_folder(DESCRIPTION_FILE)?;
        if self.belongs_to_another_backup().await.context("it cannot tell whose files these are")? {
            return Ok(());
        }
        // One policy's pathPrefix may lead into the folder of another policy's Backup.
        let own = description.split('/').filter(|segment| !segment.is_empty()).count();
        let ending = format!("/{DESCRIPTION_FILE}");
        let files = repository.list(&self.in_folder("")?, Depth::All).await?;
        if let Some(other) =
            files.iter().find(|file| file.path.ends_with(&ending) && file.path.split('/').count() > own)
        {
            anyhow::bail!("its folder holds another backup, {}", other.path);
        }
        repository.remove(&description).await?;
        repository.remove_all(&self.in_folder("")?).await
    }

    pub async fn check(&self) -> Result<()> {
        let folder = self.context.require(env::FOLDER)?;
        let pod = &self.context.pod().uid;
        let path = format!("{folder}/.ashlar-check-{pod}");
        self.write_json(&path, pod).await?;
        ensure!(self.read_json::<String>(&path).await?.as_ref() == Some(pod), "it does not give back what was written");
        self.repository.list(&format!("{folder}/"), Depth::Children).await?;
        let (location, _) = datasafed::settings(&Path::new(FILES_DIR).join(SETTINGS_FILE))?.location()?;
        let is_locked = self.repository.plain().check_object_lock(&location, &path).await;
        self.repository.remove(&path).await.and(is_locked)
    }

    pub async fn accounts(&self) -> Result<WorkerReport> {
        Ok(WorkerReport::Accounts(read_json(&self.repository, &self.in_folder(ACCOUNTS_FILE)?, false).await?))
    }

    /// Finds every described backup. The scan does not enter a backup's own folders, which may hold millions of files.
    pub async fn scan(&self) -> Result<WorkerReport> {
        let mut found = Vec::new();
        let mut unreadable = Vec::new();
        let mut bytes = 0;
        let only = self.context.var(env::ONLY_CLUSTER);
        let mut folders = vec![self.context.require(env::FOLDER)?];
        while let Some(folder) = folders.pop() {
            let entries = self.repository.list(&format!("{folder}/"), Depth::Children).await?;
            if !entries.iter().any(|entry| entry.path.rsplit('/').next() == Some(DESCRIPTION_FILE)) {
                folders.extend(entries.into_iter().filter(|entry| entry.is_folder).map(|entry| entry.path));
                continue;
            }
            match self.read_backup(&folder).await {
                Ok(backup) if only.as_ref().is_some_and(|cluster| backup.cluster() != cluster) => {}
                Ok(backup) => {
                    bytes += serde_json::to_vec(&backup)?.len();
                    ensure!(
                        bytes <= MAX_FOUND_BYTES,
                        "there are too many backups; name a folder of the store to import"
                    );
                    found.push(backup);
                }
                Err(error) => unreadable.push(self.context.sanitize(&format!("{folder}: {error:#}"))),
            }
        }
        unreadable.truncate(MAX_UNREADABLE);
        Ok(WorkerReport::Backups { found, unreadable })
    }

    /// Lists the pieces whether or not they are encrypted, because a scan has no passphrase.
    async fn all_pieces(&self, folder: &str) -> Result<Vec<Piece>> {
        Piece::list(&self.repository.plain(), folder).await
    }

    /// The damage to stored files that a restore's error points to, if any.
    pub async fn find_damage(&self, error: &anyhow::Error) -> Option<Damage> {
        if let Some(missing) = error.downcast_ref::<MissingPiece>() {
            return Some(Damage::MissingLog(missing.span));
        }
        let path = &error.downcast_ref::<Damaged>()?.path;
        let Some(piece) = Piece::parse(path, 0) else { return Some(Damage::File(path.clone())) };
        let pieces = self.all_pieces(&self.context.var(env::BASE_PATH)?).await.ok()?;
        let start = pieces
            .iter()
            .rfind(|other| other.number < piece.number)
            .map_or(Default::default(), |previous| previous.time);
        // A restore also reads the pieces from just before its full backup.
        Some(Damage::Log(Span { start, end: piece.time.checked_add(MARGIN).ok()? }))
    }

    async fn read_backup(&self, folder: &str) -> Result<FoundBackup> {
        let description: Description =
            self.read_json(&format!("{folder}/{DESCRIPTION_FILE}")).await?.context("it has just been removed")?;
        ensure!(description.version == FORMAT_VERSION, "its format, {}, is from a newer Ashlar", description.version);
        let index = self.read_json::<Index>(&format!("{folder}/{INDEX_FILE}")).await?;
        let archive = match index.map(Index::checked).transpose()? {
            // An add-on's log has no pieces.
            Some(index) if index.next() > 0 => Some(index.with_gaps(&self.all_pieces(folder).await?).summary()),
            index => index.map(|index| index.summary()),
        };
        Ok(FoundBackup { folder: format!("/{}", folder.trim_start_matches('/')), description, archive })
    }
}
