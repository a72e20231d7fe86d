//! A disk that remembers what has been synced, so that it can show what a power cut might leave.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use mrmq_store::{Disk, DiskSpace, RealDisk};
use parking_lot::{Condvar, Mutex};

const PAGE_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub struct FaultyDisk {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// By inode: the file, held open so that the number is not used again, and its contents when it was last synced.
    files: HashMap<u64, (File, Vec<u8>)>,
    /// The inode that each path had when its directory was last synced.
    names: BTreeMap<PathBuf, u64>,
    failing_syncs: u64,
    /// The power is cut once there have been this many.
    last_sync: Option<u64>,
    is_stalled: bool,
    stalled_syncs: u64,
    is_full: bool,
    max_segments: Option<usize>,
    syncs: u64,
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

pub fn segment_count(log_dir: &Path) -> usize {
    fs::read_dir(log_dir).unwrap().flatten().filter(|entry| entry.path().extension().is_none()).count()
}

impl State {
    /// The files that are in `dir` now.
    fn list(&mut self, dir: &Path) -> io::Result<BTreeMap<PathBuf, u64>> {
        let mut listed = BTreeMap::new();
        for path in fs::read_dir(dir)?.flatten().map(|entry| entry.path()).filter(|path| path.is_file()) {
            // Another thread may have just renamed it.
            let Ok(file) = File::open(&path) else { continue };
            let inode = file.metadata()?.ino();
            self.files.entry(inode).or_insert((file, Vec::new()));
            listed.insert(path, inode);
        }
        Ok(listed)
    }
}

impl FaultyDisk {
    fn before_sync(&self) -> io::Result<parking_lot::MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.stalled_syncs += u64::from(state.is_stalled);
        self.changed.wait_while(&mut state, |state| state.is_stalled);
        if state.last_sync == Some(state.syncs) {
            state.failing_syncs = u64::MAX;
        }
        if state.failing_syncs > 0 {
            state.failing_syncs -= 1;
            return Err(io::Error::other("injected disk fault"));
        }
        state.syncs += 1;
        Ok(state)
    }

    /// The next sync fails, and those after it succeed, as they do on Linux.
    pub fn fail_one_sync(&self) {
        self.state.lock().failing_syncs = 1;
    }

    /// Nothing more becomes durable.
    pub fn cut_power(&self) {
        self.state.lock().failing_syncs = u64::MAX;
        self.set_stalled(false);
    }

    pub fn cut_power_after(&self, syncs: u64) {
        let mut state = self.state.lock();
        state.last_sync = Some(state.syncs + syncs);
    }

    pub fn is_cut(&self) -> bool {
        self.state.lock().failing_syncs > 1
    }

    /// While it is stalled, syncs do not return.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.state.lock().is_stalled = is_stalled;
        self.changed.notify_all();
    }

    pub fn set_full(&self, is_full: bool) {
        self.state.lock().is_full = is_full;
    }

    /// Segments beyond this many cannot be made.
    pub fn limit_segments(&self, max: Option<usize>) {
        self.state.lock().max_segments = max;
    }

    pub fn stalled_syncs(&self) -> u64 {
        self.state.lock().stalled_syncs
    }

    pub fn syncs(&self) -> u64 {
        self.state.lock().syncs
    }

    /// Turns a stopped broker's directory into one that a power cut could have left: each page and each name
    /// that was not synced is kept or lost by chance. Returns how many pages of the CommitLog were lost.
    pub fn lose_unsynced(&self, data_dir: &Path, seed: u64) -> usize {
        let (mut state, mut random, mut lost_pages) = (self.state.lock(), fastrand::Rng::with_seed(seed), 0);
        let subdirectories =
            fs::read_dir(data_dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
        let dirs: Vec<_> = subdirectories.chain([data_dir.to_owned()]).collect();
        let present: BTreeMap<_, _> = dirs.iter().flat_map(|dir| state.list(dir).unwrap()).collect();
        let mut survivors = Vec::new();
        for path in present.keys().chain(state.names.keys()).collect::<BTreeSet<_>>() {
            let Some(inode) = if random.bool() { &present } else { &state.names }.get(path) else { continue };
            let (file, synced) = &state.files[inode];
            let mut bytes = contents(file).unwrap();
            let mut old = synced.clone();
            old.resize(bytes.len(), 0);
            for (page, old) in
                bytes.chunks_mut(PAGE_BYTES).zip(old.chunks(PAGE_BYTES)).filter(|(page, old)| page != old)
            {
                if random.bool() {
                    page.copy_from_slice(old);
                    lost_pages += usize::from(path.parent().unwrap().ends_with("commitlog"));
                }
            }
            survivors.push((path.clone(), bytes));
        }
        present.keys().for_each(|path| fs::remove_file(path).unwrap());
        survivors.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

        // After the power comes back, all that is there is durable.
        *state = State::default();
        state.names = dirs.iter().flat_map(|dir| state.list(dir).unwrap()).collect();
        state.files.values_mut().for_each(|(file, synced)| *synced = contents(file).unwrap());
        lost_pages
    }
}

impl Disk for FaultyDisk {
    fn allocate(&self, path: &Path, file: &File, len_bytes: u64) -> io::Result<()> {
        let (state, dir) = (self.state.lock(), path.parent().unwrap());
        let is_one_too_many =
            dir.ends_with("commitlog") && state.max_segments.is_some_and(|max| segment_count(dir) >= max);
        if (state.is_full || is_one_too_many) && file.metadata()?.len() < len_bytes {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        RealDisk.allocate(path, file, len_bytes)
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        let real = RealDisk.space(dir)?;
        Ok(if self.state.lock().is_full { DiskSpace { available_bytes: 0, ..real } } else { real })
    }

    fn sync(&self, path: &Path, _: &File) -> io::Result<()> {
        // What is written while the sync is under way is not covered by it.
        let file = File::open(path)?;
        let synced = contents(&file)?;
        self.before_sync()?.files.insert(file.metadata()?.ino(), (file, synced));
        Ok(())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let mut state = self.before_sync()?;
        let listed = if dir.starts_with(std::env::temp_dir()) && dir != std::env::temp_dir() {
            state.list(dir)?
        } else {
            BTreeMap::new()
        };
        state.names.retain(|path, _| path.parent() != Some(dir));
        state.names.extend(listed);
        Ok(())
    }
}
