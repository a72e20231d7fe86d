//! Segment files: finding, checking and making them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::while_trying;
use crate::format::{BadSegment, SEGMENT_HEADER_BYTES, SegmentHeader};
use crate::{Disk, Error, Position, Result};

pub(crate) const DIR_NAME: &str = "commitlog";
const NAME_DIGITS: usize = 20;
/// A segment is made under this name, so that one with a real name is always complete.
const SCRATCH_NAME: &str = "next.tmp";
const SPARE_NAME: &str = "spare.tmp";

/// The `commitlog` directory, locked against other processes for as long as this lives.
pub(crate) struct LogDir {
    pub path: PathBuf,
    lock: File,
}

impl Drop for LogDir {
    /// Closing is not enough: a child that this process is starting shares the lock until it has run its program.
    fn drop(&mut self) {
        drop(self.lock.unlock());
    }
}

#[derive(Clone)]
pub(crate) struct SegmentFile {
    pub path: PathBuf,
    pub header: SegmentHeader,
}

impl SegmentFile {
    pub(crate) fn open(&self) -> Result<File> {
        File::options().read(true).write(true).open(&self.path).map_err(while_trying("open", &self.path))
    }

    pub(crate) fn damage(&self, position: Position, cause: &'static str) -> Error {
        Error::Damaged { path: self.path.clone(), position, cause }
    }
}

impl LogDir {
    /// Like [`Self::lock`], making the directory first, durably, if it is not there.
    pub(crate) fn create_and_lock(data_dir: &Path, disk: &dyn Disk) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(data_dir.join(DIR_NAME))?;
            let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
            fs::create_dir_all(&path)?;
            path.ancestors().skip(1).take(missing).try_for_each(|parent| disk.sync_dir(parent))
        };
        create().map_err(while_trying("create the data directory", data_dir))?;
        Self::lock(data_dir)
    }

    pub(crate) fn lock(data_dir: &Path) -> Result<Self> {
        Self::lock_with(data_dir, File::try_lock)
    }

    /// Keeps out a broker, but not others that only read.
    pub(crate) fn lock_for_reading(data_dir: &Path) -> Result<Self> {
        Self::lock_with(data_dir, File::try_lock_shared)
    }

    fn lock_with(data_dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<Self> {
        let path = data_dir.join(DIR_NAME);
        // The lock is on the directory itself, so there is no lock file to lose.
        let lock = File::open(&path).map_err(while_trying("open", &path))?;
        match try_lock(&lock) {
            Ok(()) => Ok(Self { path, lock }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked { dir: data_dir.to_owned() }),
            Err(TryLockError::Error(cause)) => Err(while_trying("lock", &path)(cause)),
        }
    }

    pub(crate) fn segment_path(&self, base: Position) -> PathBuf {
        self.path.join(format!("{:0NAME_DIGITS$}", base.0))
    }

    pub(crate) fn missing(&self, base: Position) -> Error {
        Error::Damaged { path: self.segment_path(base), position: base, cause: "the file is missing" }
    }

    /// The base positions that the files are named for, in order.
    pub(crate) fn bases(&self) -> Result<Vec<Position>> {
        let list =
            || fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
        let names = list().map_err(while_trying("list", &self.path))?;
        let numbers = names
            .iter()
            .filter_map(|name| name.to_str().filter(|name| name.len() == NAME_DIGITS)?.parse().ok());
        let mut bases: Vec<_> = numbers.map(Position).collect();
        bases.sort_unstable();
        Ok(bases)
    }

    /// The segments, once it is clear that they are one store's and that none is missing between them.
    pub(crate) fn segments(&self) -> Result<Vec<SegmentFile>> {
        let (segments, problem) = self.segments_until_problem()?;
        problem.map_or(Ok(segments), Err)
    }

    /// Every file with a sound header, whatever is missing between them.
    pub(crate) fn readable_segments(&self) -> Result<Vec<SegmentFile>> {
        let paths = self.bases()?.into_iter().map(|base| self.segment_path(base));
        let read = |path: PathBuf| Ok(read_header(&path)?.map(|header| SegmentFile { path, header }));
        paths.map(read).filter_map(Result::transpose).collect()
    }

    /// The run of sound segments from the first on, and what is wrong with the next, if anything is.
    pub(crate) fn segments_until_problem(&self) -> Result<(Vec<SegmentFile>, Option<Error>)> {
        let mut segments: Vec<SegmentFile> = Vec::new();
        for base in self.bases()? {
            let expected = segments.last().map_or(base, |last| last.header.end());
            let path = self.segment_path(expected);
            let cause = if base == expected {
                match read_header(&path)? {
                    Some(header) if header.base != base => "the file has been renamed",
                    Some(header)
                        if segments.first().is_some_and(|first| first.header.store_id != header.store_id) =>
                    {
                        "the file belongs to another store"
                    }
                    Some(header) => {
                        segments.push(SegmentFile { path, header });
                        continue;
                    }
                    None => "the segment's header is unreadable",
                }
            } else {
                "the file is missing"
            };
            return Ok((segments, Some(Error::Damaged { path, position: expected, cause })));
        }
        Ok((segments, None))
    }

    /// Makes a segment, with all of its blocks. It is durable when this returns.
    pub(crate) fn create(&self, disk: &dyn Disk, header: SegmentHeader) -> Result<(SegmentFile, File)> {
        self.create_from(disk, header, false)
    }

    /// With `from_spare`, it takes the spare's blocks, if there is one.
    pub(crate) fn create_from(
        &self,
        disk: &dyn Disk,
        header: SegmentHeader,
        from_spare: bool,
    ) -> Result<(SegmentFile, File)> {
        let scratch = self.path.join(if from_spare { SPARE_NAME } else { SCRATCH_NAME });
        let path = self.segment_path(header.base);
        let create = || {
            let file =
                File::options().read(true).write(true).create(true).truncate(!from_spare).open(&scratch)?;
            disk.allocate(&scratch, &file, header.len_bytes)?;
            // A spare may have been made for a larger size of segment.
            file.set_len(header.len_bytes)?;
            disk.write_at(&scratch, &file, &header.encode(), 0)?;
            disk.sync(&scratch, &file)?;
            fs::rename(&scratch, &path)?;
            disk.sync_dir(&self.path)?;
            Ok(file)
        };
        match create() {
            Ok(file) => Ok((SegmentFile { path, header }, file)),
            Err(cause) => {
                // Give back what space it took. The next attempt starts from nothing, so a failed sync
                // is not being tried again.
                drop(fs::remove_file(&scratch));
                Err(while_trying("create the segment", &path)(cause))
            }
        }
    }

    /// 0 if there is none.
    pub(crate) fn spare_bytes(&self) -> u64 {
        self.path.join(SPARE_NAME).metadata().map_or(0, |spare| spare.len())
    }

    pub(crate) fn make_spare(&self, disk: &dyn Disk, len_bytes: u64) -> Result<()> {
        let path = self.path.join(SPARE_NAME);
        let make = || {
            disk.allocate(
                &path,
                &File::options().write(true).create(true).truncate(false).open(&path)?,
                len_bytes,
            )
        };
        make().map_err(while_trying("reserve room in", &path))
    }

    /// It is durable when this returns, so that removing one after another never leaves a gap.
    pub(crate) fn remove(&self, disk: &dyn Disk, base: Position) -> Result<()> {
        let path = self.segment_path(base);
        fs::remove_file(&path).and_then(|()| disk.sync_dir(&self.path)).map_err(while_trying("remove", &path))
    }
}

fn read_header(path: &Path) -> Result<Option<SegmentHeader>> {
    let mut bytes = [0; SEGMENT_HEADER_BYTES];
    match File::open(path).and_then(|file| file.read_exact_at(&mut bytes, 0)) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        result => result.map_err(while_trying("read", path))?,
    }
    match SegmentHeader::decode(&bytes) {
        Ok(header) => Ok(Some(header)),
        Err(BadSegment::Damaged) => Ok(None),
        Err(BadSegment::NewerFormat(found)) => Err(Error::NewerFormat { path: path.to_owned(), found }),
    }
}
